"""A linear probe: how well a linear classifier reads the classes off the frozen image tower."""

import numpy as np
import scipy.optimize
import scipy.special
from jaxtyping import Float

from siglip_jax.data.records import Source
from siglip_jax.errors import UserError
from siglip_jax.evaluation.zeroshot import embed_labelled
from siglip_jax.inference.dual_encoder import DualEncoderModel

_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)


def probe_scores(model: DualEncoderModel, train: Source, test: Source) -> dict[str, float]:
    """Fits a logistic regression to the features before the projector."""
    (features, labels), (test_features, test_labels) = (
        embed_labelled(model, data, pooled=True) for data in (train, test)
    )
    numbers = {label: number for number, label in enumerate(sorted(set(labels)))}
    if unseen := set(test_labels) - numbers.keys():
        raise UserError(f"{test.location.where} has the label {min(unseen)!r}, which {train.location.where} lacks.")
    y, test_y = (np.array([numbers[label] for label in names]) for names in (labels, test_labels))
    accuracy = probe_accuracy(features, y, test_features, test_y)
    return {"probe_top1": accuracy, "num_images": len(test_y), "num_classes": len(numbers)}


def probe_accuracy(features: np.ndarray, y: np.ndarray, test_features: np.ndarray, test_y: np.ndarray) -> float:
    """The classes are numbered from 0."""
    mean, spread = features.mean(axis=0), features.std(axis=0) + 1e-6
    x, test_x = (np.pad((f - mean) / spread, ((0, 0), (0, 1)), constant_values=1) for f in (features, test_features))
    # The penalty is chosen on a fifth of the training data, never on the test data.
    check, fit = np.split(np.random.default_rng(0).permutation(len(x)), [max(len(x) // 5, 1)])
    weights, trials = np.zeros((x.shape[1], y.max() + 1)), []
    for penalty in _PENALTIES:
        weights = _fit(x[fit], y[fit], weights, penalty)
        trials.append((np.mean((x[check] @ weights).argmax(axis=1) == y[check]), penalty, weights))
    _, penalty, weights = max(trials, key=lambda trial: trial[:2])
    return float(np.mean((test_x @ _fit(x, y, weights, penalty)).argmax(axis=1) == test_y))


def _fit(x: Float[np.ndarray, "rows features"], y: np.ndarray, start: np.ndarray, penalty: float) -> np.ndarray:
    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(start.shape)
        log_probabilities = scipy.special.log_softmax(x @ weights.astype(np.float32), axis=1)
        logit_gradients = np.exp(log_probabilities)
        logit_gradients[np.arange(len(y)), y] -= 1
        loss = -log_probabilities[np.arange(len(y)), y].mean(dtype=np.float64) + penalty / 2 * flat @ flat
        return loss, (x.T @ logit_gradients / len(y) + penalty * weights).ravel()

    result = scipy.optimize.minimize(
        loss_and_gradient, start.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": 200}
    )
    return result.x.reshape(start.shape)
