"""`siglip eval`. What only some kinds of evaluation need is imported by them, which saves the others a second."""

import dataclasses
import itertools
from collections.abc import Sequence

from siglip_jax import files
from siglip_jax.data.groups import check_groups
from siglip_jax.data.sources import open_source
from siglip_jax.errors import UserError
from siglip_jax.evaluation.details import NO_DETAILS, Details
from siglip_jax.evaluation.retrieval import Reranker, retrieval_scores
from siglip_jax.evaluation.zeroshot import zeroshot_scores
from siglip_jax.inference.fusion import count_reranked
from siglip_jax.inference.loading import as_dual_encoder, as_model, as_reranker, as_vlm, opened
from siglip_jax.storage.models import ModelLike
from siglip_jax.storage.stored_model import StoredModel

# For a model that has no caption.length of its own.
_CAPTION_TOKENS = 256
_NOTHING_TO_RERANK = "--rerank is for retrieval. Give --retrieval DATA."


def _own_scores(
    model: ModelLike, templates: Sequence[str], details: Details, dtype: str, reranker: Reranker | None
) -> dict[str, float]:
    from siglip_jax.data.training_set import TrainingSet
    from siglip_jax.evaluation.scorers import Retrieval, ZeroShot
    from siglip_jax.evaluation.suite import Suite, evaluation_sets
    from siglip_jax.storage.run_folder import RunModel
    from siglip_jax.tasks.registry import make_task

    found = opened(model)
    stored = found if isinstance(found, StoredModel) else found.stored
    if stored and isinstance(saved := stored.as_saved, RunModel):
        run, config = saved.run, saved.run.config
        config = dataclasses.replace(
            config, eval=dataclasses.replace(config.eval, prompts=tuple(templates) or config.eval.prompts)
        )
        task = make_task(config, None, run)
        needs_data = config.data.holdout or task.scores_need_data
        data = TrainingSet(config.data, legacy=run.has_legacy_data) if needs_data else None
        if data and data.held_out and run.has_other_data(data.fingerprint, data.checksums):
            raise UserError(f"{config.data.train} has changed, so the run's held-out split cannot be made again.")
        if (suite := task.suite(evaluation_sets(config, data), data)).scorers:
            scorers = dict(suite.scorers)
            labelled, paired = (
                {n: s for n, s in scorers.items() if isinstance(s, kind)} for kind in (ZeroShot, Retrieval)
            )
            details.check(suite.sources, has_labels=bool(labelled), has_pairs=bool(paired))
            if reranker and not paired:
                raise UserError(_NOTHING_TO_RERANK)
            for scorer in suite.scorers.values():
                if isinstance(scorer, Retrieval):
                    scorer.reranker = reranker
            for name, scorer in itertools.islice((labelled or paired).items(), 1):
                scorers[name] = dataclasses.replace(scorer, details=details)
            return Suite(scorers)(as_model(found, dtype=dtype))
    raise UserError(
        "This model has no evaluation data of its own. Give --retrieval DATA or --zeroshot DATA; or, for a "
        "vision-language model, --captions DATA."
    )


def evaluate(
    model: ModelLike,
    *,
    retrieval: files.PathLike | None = None,
    zeroshot: files.PathLike | None = None,
    probe: tuple[files.PathLike, files.PathLike] | None = None,
    captions: files.PathLike | None = None,
    templates: Sequence[str] = (),
    per_class: bool = False,
    confusion: files.PathLike | None = None,
    mistakes: files.PathLike | None = None,
    dtype: str = "auto",
    rerank: ModelLike | None = None,
    rerank_top: int | None = None,
) -> dict[str, float]:
    """Scores MODEL on the DATA given, or else on its run's own evaluation data. `probe` is (training, test) DATA.

    `per_class` adds scores for each class, and `confusion` and `mistakes` name figures to draw. They are of the first
    labelled set; without one, `mistakes` is of the first set with captions.

    `rerank`, a fusion model, reorders each query's best `rerank_top` candidates, and adds the recalls after that.
    """
    details, top = Details(per_class, confusion, mistakes), count_reranked(rerank, rerank_top)
    if top and not retrieval and (zeroshot or probe or captions):
        raise UserError(_NOTHING_TO_RERANK)
    reranker = None if rerank is None else Reranker(as_reranker(rerank, dtype), top)
    if reranker and rerank == model:  # It is then in memory once.
        model = reranker.model
    if not (retrieval or zeroshot or probe):
        if not captions:
            return _own_scores(model, templates, details, dtype, reranker)
        from siglip_jax.evaluation.answers import AnswerScorer
        from siglip_jax.evaluation.captions import CaptionScorer

        details.check([], has_labels=False, has_pairs=False)
        source = open_source(captions)
        scorer = AnswerScorer(source) if source.has_conversations else CaptionScorer(source, _CAPTION_TOKENS)
        return scorer(as_vlm(model, dtype))
    if captions:
        raise UserError(
            "--captions is for a vision-language model, and the other kinds of data are for a dual encoder."
        )
    pairs, labelled = (open_source(data) if data else None for data in (retrieval, zeroshot))
    probe_sources = [open_source(data) for data in probe or ()]
    if pairs:
        check_groups(pairs)
    details.check(filter(None, [pairs, labelled, *probe_sources]), has_labels=bool(labelled), has_pairs=bool(pairs))
    encoder, results = as_dual_encoder(model, dtype=dtype), {}
    if pairs:
        results["retrieval"] = retrieval_scores(encoder, pairs, NO_DETAILS if labelled else details, reranker)
    if labelled:
        results["zeroshot"] = zeroshot_scores(encoder, labelled, templates, details)
    if probe_sources:
        from siglip_jax.evaluation.probe import probe_scores

        results["probe"] = probe_scores(encoder, *probe_sources)
    scores: dict[str, float] = {}
    for kind, own in results.items():
        scores |= {f"{kind}/{key}" if key in scores else key: value for key, value in own.items()}
    return scores
