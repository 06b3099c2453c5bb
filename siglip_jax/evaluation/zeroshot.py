"""Zero-shot classification accuracy."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from siglip_jax.data.labels import ClassPrompts
from siglip_jax.data.records import Record, Source
from siglip_jax.errors import UserError
from siglip_jax.evaluation import shares
from siglip_jax.evaluation.details import NO_DETAILS, Details, closest
from siglip_jax.evaluation.ranks import Ranks, match_ranks
from siglip_jax.inference.classify import encode_classes
from siglip_jax.inference.dual_encoder import DualEncoderModel, Embeddings

ZEROSHOT_METRICS = ("top1", "top5")


def embed_labelled(model: DualEncoderModel, source: Source, *, pooled: bool = False) -> tuple[Embeddings, list[str]]:
    return _embed_named(model, source, pooled=pooled)[:2]


def _embed_named(
    model: DualEncoderModel, source: Source, *, pooled: bool = False
) -> tuple[Embeddings, list[str], list[str]]:
    """Each image's embedding, label and name."""
    if not source.has_labels:
        raise source.missing("label")
    source, labels, names, seen = shares.shared_out(model, source, pooled=pooled), [], [], set()

    def distinct_images() -> Iterator[Record]:
        for row, record in enumerate(source):
            if record.problem or record.label is None:
                problem = record.problem or "has no label"
                raise UserError(f"{record.name} in {source.location.where}: {problem}. Mend or remove it.")
            # A table with a row for each caption repeats its images.
            if (key := (source.has_captions and source.identity(record)) or row) not in seen:
                seen.add(key)
                labels.append(record.label)
                names.append(record.name)
                yield record

    return shares.encode(model, source, distinct_images(), pooled=pooled), labels, names


def zeroshot_scores(
    model: DualEncoderModel, source: Source, templates: Sequence[str] = (), details: Details = NO_DETAILS
) -> dict[str, float]:
    prompts = ClassPrompts(source, templates)
    images, labels, image_names = _embed_named(model, source)
    names, numbers = prompts.classes(labels)
    if len(names) < 2:
        raise UserError(f"{source.location.where} has the one class {names[0]!r}, so any model would score 1.")
    classes = encode_classes(model, names, prompts.templates)
    truth = np.array([numbers[label] for label in labels])
    ranks, _ = match_ranks(images, truth, classes, np.arange(len(names)), model.mesh)
    scores = {name: ranks.recall(k) for name, k in zip(ZEROSHOT_METRICS, (1, 5), strict=True)}
    scores |= {"num_images": len(labels), "num_classes": len(names)}
    if details == NO_DETAILS:
        return scores
    names, choices = _told_apart(names), closest(images, truth, classes, np.arange(len(names)))
    details.draw_mistakes(source, image_names, choices, names)
    details.draw_confusion(truth, choices.chosen, names)
    return scores | (_class_scores(ranks, truth, choices.chosen, names) if details.per_class else {})


def _told_apart(names: Sequence[str]) -> list[str]:
    """Published lists repeat a name for different classes. Those get their numbers."""
    counts = collections.Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def _class_scores(ranks: Ranks, truth: np.ndarray, chosen: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """For each class that has images. A class that is never chosen has a precision of 0."""
    scores, accuracies = dict[str, float](), []
    for number in np.unique(truth):
        own, taken = truth == number, chosen == number
        accuracies.append(Ranks(*(counts[own] for counts in ranks)).recall(1))
        values = {"top1": accuracies[-1], "precision": float((own & taken).sum() / max(taken.sum(), 1))}
        scores |= {f"class/{names[number]}/{key}": value for key, value in values.items()}
        scores[f"class/{names[number]}/num_images"] = int(own.sum())
    return {"mean_class_top1": float(np.mean(accuracies))} | scores
