import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from siglip_jax.losses.cross_entropy import Logits, soft_losses, token_losses


def random_logits(seed, tokens, outputs):
    rng = np.random.default_rng(seed)
    return Logits(*(rng.normal(size=shape).astype(np.float32) for shape in ((3, tokens, 8), (outputs, 8), (outputs,))))


def log_softmax(logits):
    return scipy.special.log_softmax(logits.features.astype(np.float64) @ logits.table.T + logits.bias, axis=-1)


def check(function, student, wanted):
    """Against the cross-entropy with the `wanted` probabilities, and its gradient, worked out densely in float64."""
    np.testing.assert_allclose(
        jax.jit(function)(student), -(wanted * log_softmax(student)).sum(-1), rtol=1e-5, atol=1e-5
    )
    errors = np.exp(log_softmax(student)) * wanted.sum(-1, keepdims=True) - wanted
    expected = errors @ student.table, np.einsum("bto,btw->ow", errors, student.features), errors.sum((0, 1))
    for found, right in zip(jax.jit(jax.grad(lambda own: function(own).sum()))(student), expected, strict=True):
        np.testing.assert_allclose(found, right, atol=2e-5)


@pytest.mark.parametrize(("outputs", "smoothing"), [(5, 0), (37, 0.1), (20_001, 0)])
def test_token_losses_equal_the_dense_formula(outputs, smoothing):
    targets = np.random.default_rng(1).integers(outputs, size=(3, 6))
    targets[0, :2], targets[1, 0] = -1, outputs - 1
    wanted = ((1 - smoothing) * (targets[..., None] == np.arange(outputs)) + smoothing / outputs) * (targets >= 0)[
        ..., None
    ]
    check(lambda own: token_losses(own, jnp.array(targets), smoothing=smoothing), random_logits(0, 6, outputs), wanted)


@pytest.mark.parametrize(("outputs", "teacher_tokens"), [(5, 1), (38, 6)])
def test_soft_losses_equal_the_dense_formula(outputs, teacher_tokens):
    teacher = random_logits(1, teacher_tokens, outputs)
    wanted = np.exp(log_softmax(teacher)) * np.ones((3, 6, 1))
    check(lambda own: soft_losses(own, teacher), random_logits(0, 6, outputs), wanted)


def test_no_array_has_the_size_of_all_logits():
    rows, length, outputs = 32, 64, 256_000
    logits = Logits(
        *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((rows, length, 16), (outputs, 16), (outputs,)))
    )
    gradient = jax.jit(jax.grad(lambda own: token_losses(own, jnp.zeros((rows, length), int)).sum()))
    assert gradient.lower(logits).compile().memory_analysis().temp_size_in_bytes < 4 * rows * length * outputs / 8
