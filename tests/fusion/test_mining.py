import jax
import numpy as np
import pytest
from scipy.special import softmax

from siglip_jax.losses.mining import hard_negatives, matching_losses
from siglip_jax.sharding import make_mesh

RNG, ROWS, SCALE = np.random.default_rng(0), 24, 3.0
IMAGES, TEXTS = (own / np.linalg.norm(own, axis=1, keepdims=True) for own in RNG.normal(size=(2, ROWS, 4)))
DUPLICATES = tuple(RNG.integers(0, 6, (2, ROWS, 1), np.int32))
KEYS = RNG.integers(0, 2**32, (4000, ROWS, 2), np.uint32)
# A text's one token is its row's number.
NUMBERS = np.arange(ROWS)[:, None]
ALLOWED = np.logical_and(*(own != own.T for own in DUPLICATES))


def mine(keys, order=slice(None), duplicates=DUPLICATES, **options):
    given = IMAGES[order], TEXTS[order], SCALE, NUMBERS[order], keys[order]
    return hard_negatives(*given, duplicates=tuple(own[order] for own in duplicates), **options)


def test_pairs_are_drawn_as_often_as_blip_draws_them_and_never_among_duplicates():
    ids, weights = jax.device_get(jax.jit(jax.vmap(lambda keys: mine(keys, tile_size=7)))(KEYS))
    # For each kind of negative, how much weight each (image, text) pair gets in a step.
    found = np.einsum("sik,sikj->kij", weights, ids == np.arange(ROWS)) / len(KEYS)
    logits = np.where(ALLOWED, SCALE * IMAGES @ TEXTS.T, -np.inf)
    assert not found[:, ~ALLOWED].any()
    np.testing.assert_allclose(found[0], softmax(logits, axis=1), atol=0.03)
    np.testing.assert_allclose(found[1], softmax(logits, axis=0), atol=0.04)
    np.testing.assert_allclose(weights[0, :, 1], softmax(logits, axis=0).sum(axis=1), rtol=1e-5)


@pytest.mark.parametrize(("devices", "tile_size"), [(8, 2), (3, 5)])
def test_no_mesh_tile_or_order_of_rows_changes_the_draw(devices, tile_size):
    plain, order = jax.jit(mine)(KEYS[0]), RNG.permutation(ROWS)
    mesh = make_mesh(devices=jax.devices()[:devices])
    other = jax.jit(lambda keys: mine(keys, order, mesh=mesh, tile_size=tile_size))(KEYS[0])
    np.testing.assert_array_equal(other.ids, plain.ids[order])
    np.testing.assert_allclose(other.weights, plain.weights[order], rtol=1e-5)


def test_a_batch_of_one_picture_has_only_its_matching_pairs_in_the_loss():
    negatives = jax.jit(lambda keys: mine(keys, duplicates=(np.zeros((ROWS, 1), int),)))(KEYS[0])
    logits = RNG.normal(size=(ROWS, 3))
    np.testing.assert_allclose(matching_losses(logits, negatives.weights), np.log1p(np.exp(-logits[:, 0])) / 3, 1e-5)


def test_memory_grows_with_the_batch_and_not_with_its_square():
    def bytes_for(rows):
        vectors, ids, keys = (
            jax.ShapeDtypeStruct((rows, n), dtype) for n, dtype in ((8, "float32"), (4, "int32"), (2, "uint32"))
        )
        draw = jax.jit(lambda *arrays: hard_negatives(*arrays, tile_size=64))
        return draw.lower(vectors, vectors, 1.0, ids, keys).compile().memory_analysis().temp_size_in_bytes

    assert bytes_for(16_384) < 16_384**2 / 100
