import dataclasses

import jax
import numpy as np
import pytest
from scipy.special import softmax

from siglip_jax import sharding, trees
from siglip_jax.models import layers
from siglip_jax.models.architecture import SIZES, Architecture, named_image_tower, named_text_tower
from siglip_jax.models.compute import Compute
from siglip_jax.models.dual_encoder import DualEncoder
from siglip_jax.models.positions import resize_grid

RNG = np.random.default_rng(0)
PIXELS, IDS = np.float32(RNG.uniform(-1, 1, (3, 32, 32, 3))), RNG.integers(2, 50, (3, 16))
IDS[range(3), [4, 15, 0]] = 1


def architecture(size="mini", style="siglip", *, image=(), text=()):
    tower = dataclasses.replace(named_image_tower(size, style), **dict(image))
    return Architecture(
        image=tower, text=dataclasses.replace(named_text_tower(size, style), **dict(text)), embed_dim=tower.width
    )


def noisy_params(encoder):
    """Biases and scales that are not 0 and 1, so that a misplaced one shows."""
    return jax.tree.map(lambda x: np.asarray(x) + np.float32(RNG.normal(0, 0.05, x.shape)), encoder.draw_params(0))


def encode(encoder, name, params):
    return jax.jit(lambda p: encoder.bind({"params": p}).encode(name, PIXELS if name == "image" else IDS))(params)


def textbook(tower, p, x, ends=None):
    """A tower in float64, every token through every layer."""

    def dense(p, x):
        return x @ np.float64(p["kernel"]) + p.get("bias", 0)

    def norm(p, x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + tower.norm_epsilon) * p[
            "scale"
        ] + p["bias"]

    def activate(x):
        if tower.activation == "quick_gelu":
            return x / (1 + np.exp(-1.702 * x))
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    def add_mlp(p, x):
        return x + dense(p["mlp"]["down"], activate(dense(p["mlp"]["up"], norm(p["mlp_norm"], x))))

    def attend(p, queries, x, causal=False):
        q, k, v = (
            dense(p[n], a).reshape(*a.shape[:2], tower.heads, -1)
            for n, a in (("query", queries), ("key", x), ("value", x))
        )
        scores = np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1])
        scores = np.where(np.tri(x.shape[1], dtype=bool), scores, -np.inf) if causal else scores
        return dense(p["out"], np.einsum("bhqk,bkhd->bqhd", softmax(scores, -1), v).reshape(queries.shape))

    if "patches" in p:
        x = dense(
            p["patches"],
            np.stack([x[:, i : i + 8, j : j + 8].reshape(3, -1) for i in range(0, 32, 8) for j in range(0, 32, 8)], 1),
        )
        x = np.concatenate([np.tile(p["class_token"], (3, 1, 1)), x], 1) if "class_token" in p else x
    else:
        x = np.float64(p["tokens"])[x]
    x = x + p["positions"]
    x = norm(p["input_norm"], x) if "input_norm" in p else x
    for layer in range(tower.depth):
        block = jax.tree.map(lambda stacked, layer=layer: stacked[layer], p["blocks"])
        normed = norm(block["attention_norm"], x)
        x = add_mlp(block, x + attend(block["attention"], normed, normed, getattr(tower, "causal", False)))
    x = norm(p["final_norm"], x)
    if tower.pooling == "attention":
        x = add_mlp(p["pool"], attend(p["pool"]["attention"], np.tile(p["pool"]["probe"], (3, 1, 1)), x))[:, 0]
    else:
        x = {"mean": x.mean(1), "class_token": x[:, 0], "last": x[:, -1], "eos": x[range(3), [4, 15, 0]]}[tower.pooling]
    x = activate(dense(p["projector_hidden"], x)) if "projector_hidden" in p else x
    x = dense(p["projector"], x) if "projector" in p else x
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    "shape",
    [
        architecture(),
        architecture(style="clip"),
        architecture(image={"pooling": "mean", "projector": "mlp"}, text={"projector": "none", "depth": 1}),
    ],
)
def test_towers_equal_the_textbook_form(shape):
    encoder, frozen = DualEncoder(shape), DualEncoder(shape, frozen_layers=(2, 2))
    params = noisy_params(encoder)
    both = jax.jit(encoder.apply)({"params": params}, PIXELS, IDS)
    for name, inputs, with_tokens in zip(("image", "text"), (PIXELS, IDS), both, strict=False):
        for found in (with_tokens, encode(encoder, name, params), encode(frozen, name, params)):
            np.testing.assert_allclose(found, textbook(shape.towers[name], params[name], inputs), atol=3e-6)


@pytest.mark.parametrize(("style", "compute"), [("siglip", Compute(unroll=True)), ("clip", Compute(remat="full"))])
def test_gradients_equal_finite_differences_of_the_textbook_form(style, compute):
    shape = architecture(style=style)
    encoder, cotangent = DualEncoder(shape, compute), RNG.normal(size=(3, 64))
    params = noisy_params(encoder)
    for name, inputs in (("image", PIXELS), ("text", IDS)):
        found = jax.grad(lambda p, name=name: (encode(encoder, name, p) * cotangent).sum())(params)[name]
        for leaf, value in trees.by_name(params[name]).items():
            direction = RNG.normal(size=value.shape)
            ends = (trees.merge(params[name], trees.from_names({leaf: value + h * direction})) for h in (1e-6, -1e-6))
            up, down = ((textbook(shape.towers[name], end, inputs) * cotangent).sum() for end in ends)
            expected = pytest.approx((up - down) / 2e-6, rel=2e-3, abs=2e-4)
            assert (np.asarray(trees.by_name(found)[leaf]) * direction).sum() == expected, leaf


def test_bfloat16_compute_keeps_float32_embeddings_close():
    params = DualEncoder(architecture()).draw_params(0)
    for name in ("image", "text"):
        exact, rough = (
            encode(DualEncoder(architecture(), Compute(dtype=d)), name, params) for d in ("float32", "bfloat16")
        )
        assert rough.dtype == np.float32
        assert 1e-5 < np.abs(rough - exact).max() < 0.02


def test_named_sizes_have_the_published_parameter_counts():
    base = DualEncoder(architecture("B")).shapes()
    assert [round(trees.count(base[name]) / 1e6, 2) for name in ("image", "text")] == [92.88, 110.27]
    large = DualEncoder(architecture("So400m", image={"patch_size": 14, "resolution": 384})).shapes()
    assert large["image"]["positions"].shape == (729, 1152)
    assert round(trees.count(large) / 1e6) == 878
    assert (architecture("g-opt").text.width, architecture("g-opt").embed_dim) == (1152, 1536)
    assert all(width % heads == 0 for width, _, _, heads in SIZES.values())


def test_weights_are_made_sharded_and_do_not_depend_on_the_mesh():
    encoder = DualEncoder(architecture())
    sharded = encoder.draw_params(3, sharding.abstract_state(encoder.shapes(), sharding.make_mesh(fsdp=4)))
    assert sharded["image"]["blocks"]["mlp"]["up"]["kernel"].addressable_shards[0].data.shape == (2, 64, 64)
    jax.tree.map(np.testing.assert_array_equal, sharded, encoder.draw_params(3))
    assert not np.array_equal(sharded["text"]["tokens"], encoder.draw_params(4)["text"]["tokens"])


def test_a_resized_grid_has_its_size_and_keeps_its_axes():
    grid = np.float32(np.stack(np.mgrid[:14, :14], axis=-1))
    np.testing.assert_array_equal(resize_grid(grid, 14, 14), grid)
    assert resize_grid(np.ones((37, 37, 1)), 39, 39) == pytest.approx(np.ones((39, 39, 1)))
    wide = resize_grid(grid, 7, 61)
    np.testing.assert_allclose(wide[1:-1, 30], [[2 * row + 0.5, 6.5] for row in range(1, 6)], atol=1e-5)


@pytest.mark.parametrize("causal", [False, True])
def test_the_fused_kernel_gets_even_lengths_and_its_padding_changes_nothing(monkeypatch, causal):
    def kernel(*parts, **options):
        assert [part.shape[1] for part in parts] == [6] * 3
        return jax.nn.dot_product_attention(*parts, **options)

    monkeypatch.setattr(layers, "_cudnn_attention", kernel)
    parts = np.float32(RNG.normal(size=(3, 2, 5, 2, 8)))
    ours = jax.jit(lambda: layers.attend_fused(*parts, causal=causal, compute=Compute()))()
    np.testing.assert_allclose(
        ours, jax.jit(lambda: jax.nn.dot_product_attention(*parts, is_causal=causal))(), atol=1e-6
    )
