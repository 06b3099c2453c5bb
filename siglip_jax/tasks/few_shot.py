"""`siglip few-shot`: moves each class's text embedding towards a few of its images, with no pass backward."""

import collections
import logging
from collections.abc import Sequence

import numpy as np
import scipy.optimize
import scipy.special
from jaxtyping import Float, Integer

from siglip_jax import cluster, files, trees
from siglip_jax.data.labels import ClassPrompts, fill_templates, first_clash
from siglip_jax.data.records import Selection, Source
from siglip_jax.data.sources import open_source
from siglip_jax.errors import UserError
from siglip_jax.evaluation.zeroshot import embed_labelled
from siglip_jax.inference.dual_encoder import DualEncoderModel, Embeddings, check_finite
from siglip_jax.inference.loading import as_dual_encoder
from siglip_jax.inference.model import unit_vectors
from siglip_jax.storage import saved_model
from siglip_jax.storage.models import ModelLike

# On the squared distance that the classes move, times the scale squared, beside the images' summed cross-entropy.
PENALTY = 0.01
# Keeps the kernel's change small along directions in which the prompts hardly differ.
_RIDGE = 1e-4
_KERNEL = "text/projector/kernel"
log = logging.getLogger(__name__)


def few_shot(
    model: ModelLike,
    data: files.PathLike,
    *,
    shots: int | None = None,
    templates: Sequence[str] = (),
    out: files.PathLike | None = None,
) -> DualEncoderModel:
    """The model, adapted to the labelled DATA, or to the first `shots` images of each class. `out` is a folder for it.

    Only the text tower's last matrix changes, so the embeddings of images stay valid.
    """
    if shots is not None and shots < 1:
        raise UserError(f"shots is a number of images for each class, from 1 up, not {shots}.")
    if out is not None:
        saved_model.check_can_save(out)
    source = open_source(data)
    prompts = ClassPrompts(source, templates)
    model = as_dual_encoder(model, dtype="float32")
    if not (tower := model.description.architecture.text) or tower.projector != "linear":
        raise UserError("Few-shot adaptation changes the text tower's linear projector, and this model has none.")
    images, labels = embed_labelled(model, _first_of_each(source, shots) if shots else source)
    names, numbers = prompts.classes(labels)
    if len(set(labels)) < 2:
        raise UserError(f"{source.location.where} has the one class {labels[0]!r}, so there is nothing to tell apart.")

    params = trees.by_name(model.params)
    kernel = cluster.to_host(params[_KERNEL])
    filled = [fill_templates(name, prompts.templates) for name in names]
    if clash := first_clash(names, (model.tokenize(own).tobytes() for own in filled)):
        raise UserError(
            f"The classes {clash[0]!r} and {clash[1]!r} are the same text to this model. Try a shorter template."
        )
    pooled = model.pooled_texts([prompt for own in filled for prompt in own])
    texts = (pooled @ kernel + np.asarray(params.get("text/projector/bias", 0))).reshape(
        len(names), -1, images.shape[1]
    )
    means = unit_vectors(texts).mean(axis=1)
    moves = fit_moves(
        check_finite(images), np.array([numbers[label] for label in labels]), unit_vectors(means), model.scale
    )
    # Each prompt moves as its class does, in proportion to its length.
    lengths = np.linalg.norm(texts, axis=2, keepdims=True) * np.linalg.norm(means, axis=1)[:, None, None]
    change = _least_change(pooled, (lengths * moves[:, None]).reshape(len(pooled), -1))
    adapted = model.replace(params=trees.from_names(params | {_KERNEL: kernel + change}))
    log.info("Adapted to %s images of %s classes", f"{len(labels):,}", f"{len(set(labels)):,}")
    if out is not None:
        adapted.save(out)
    return adapted


def _first_of_each(source: Source, shots: int) -> Source:
    records, counts = [], collections.Counter[str | None]()
    for record in source:
        counts[record.label] += 1
        records += [record] * (counts[record.label] <= shots)
    return Selection(source, records)


def fit_moves(
    images: Embeddings,
    truth: Integer[np.ndarray, " count"],
    classes: Embeddings,
    scale: float,
    penalty: float = PENALTY,
) -> Float[np.ndarray, "classes dim"]:
    """What to add to each class's unit vector. The more images, the further they can pull it."""

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        moved = classes + flat.reshape(classes.shape) / scale
        lengths = np.linalg.norm(moved, axis=1, keepdims=True)
        unit = moved / lengths
        log_probabilities = scipy.special.log_softmax(scale * (images @ unit.T), axis=1)
        errors = np.exp(log_probabilities)
        errors[np.arange(len(truth)), truth] -= 1
        gradient = errors.T @ images
        gradient = (gradient - unit * np.sum(gradient * unit, axis=1, keepdims=True)) / lengths
        loss = penalty / 2 * flat @ flat - log_probabilities[np.arange(len(truth)), truth].sum()
        return loss, gradient.ravel() + penalty * flat

    found = scipy.optimize.minimize(
        loss_and_gradient, np.zeros(classes.size), jac=True, method="L-BFGS-B", options={"maxiter": 200}
    )
    return unit_vectors(classes + found.x.reshape(classes.shape) / scale) - classes


def _least_change(
    inputs: Float[np.ndarray, "prompts width"], changes: Float[np.ndarray, "prompts dim"]
) -> Float[np.ndarray, "width dim"]:
    """The smallest change to a kernel that changes its outputs so, as nearly as its width allows."""
    gram = inputs.T.astype(np.float64) @ inputs
    ridge = _RIDGE * np.trace(gram) / len(inputs) * np.eye(len(gram))
    return np.linalg.solve(gram + ridge, inputs.T @ changes).astype(np.float32)
