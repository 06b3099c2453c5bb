"""The losses as their papers write them, in float64 NumPy, with gradients worked out by hand."""

import numpy as np
from scipy.special import expit, log_softmax, logsumexp


def _counted(size, keys):
    counted = np.ones((size, size), bool)
    for key in keys:
        counted &= key[:, None] != key[None, :]
    return counted | np.eye(size, dtype=bool)


def sigmoid(images, texts, scale, bias, keys=()):
    images, texts, size = np.float64(images), np.float64(texts), len(images)
    cosines, signs, counted = images @ texts.T, 2 * np.eye(size) - 1, _counted(size, keys)
    margins = signs * (scale * cosines + bias)
    slopes = -signs * expit(-margins) * counted / size
    loss = (np.logaddexp(0, -margins) * counted).sum() / size
    return loss, (scale * slopes @ texts, scale * slopes.T @ images, (slopes * cosines).sum(), slopes.sum())


def infonce(images, texts, scale, keys=()):
    images, texts, size = np.float64(images), np.float64(texts), len(images)
    cosines = images @ texts.T
    logits = np.where(_counted(size, keys), scale * cosines, -np.inf)
    log_probabilities = [logits - logsumexp(logits, axis=axis, keepdims=True) for axis in (0, 1)]
    slopes = sum(np.exp(p) - np.eye(size) for p in log_probabilities) / (2 * size)
    loss = -sum(np.trace(p) for p in log_probabilities) / (2 * size)
    return loss, (scale * slopes @ texts, scale * slopes.T @ images, (slopes * cosines).sum())


def distillation(images, texts, scale, teacher_images, teacher_texts, teacher_scale):
    images, texts, size = np.float64(images), np.float64(texts), len(images)
    cosines, taught = images @ texts.T, teacher_scale * np.float64(teacher_images) @ np.float64(teacher_texts).T
    both = [(log_softmax(taught, axis), log_softmax(scale * cosines, axis)) for axis in (0, 1)]
    loss = sum((np.exp(p) * (p - q)).sum() for p, q in both) / (2 * size)
    slopes = sum(np.exp(q) - np.exp(p) for p, q in both) / (2 * size)
    return loss, (scale * slopes @ texts, scale * slopes.T @ images, (slopes * cosines).sum())
