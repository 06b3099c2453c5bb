import math
import re
import shutil

import jax
import numpy as np
import optax
import pytest

import siglip_jax
from siglip_jax import sharding, trees
from siglip_jax.capacity import costs
from siglip_jax.config.loading import resolve
from siglip_jax.config.schema import OptimizerConfig
from siglip_jax.experiments.planning import trainer_without_data
from siglip_jax.training.optimizer import make_optimizer
from siglip_jax.training.schedule import Schedule
from siglip_jax.training.sizing import Hardware
from tests import dense
from tests.samples import TINY

RNG = np.random.default_rng(0)
BATCH = {
    "image": RNG.integers(0, 256, (24, 16, 16, 3), np.uint8),
    "text": RNG.integers(0, 320, (24, 8), np.int32),
    "key": RNG.integers(0, 2**32, (24, 2), np.uint32),
    **{name: np.repeat(RNG.integers(0, 20, (24, 1), np.uint32), 2, axis=1) for name in ("image_keys", "text_keys")},
}


def make_trainer(devices=1, **changes):
    hardware = Hardware(lambda fsdp: sharding.make_mesh(fsdp=fsdp, devices=jax.devices()[:devices]), 2**32)
    return trainer_without_data(resolve("emoji", TINY | changes), hardware)


def start(trainer):
    return trainer.start(trainer.objective.initial_params(trainer.mesh))


def values_and_gradients(trainer):
    batch = jax.device_put(BATCH, sharding.row_sharding(trainer.mesh))
    values, found = jax.device_get(jax.jit(trainer.values_and_gradients)(*start(trainer), batch, 3))
    return jax.tree.map(float, values), trees.by_name(found)


def gradients(trainer):
    values, found = values_and_gradients(trainer)
    return float(values["loss"]), found


def take_step(trainer, state, frozen, rate):
    return trainer.step(state, frozen, BATCH, np.zeros((trainer.mesh.size, 3), np.int32), np.float32(rate), np.int32(1))


@pytest.fixture(scope="module")
def plain():
    return {
        name: gradients(make_trainer(**{"loss.name": name, "compute.remat": "none"})) for name in ("sigmoid", "infonce")
    }


def assert_close(ours, theirs):
    largest = max(np.abs(leaf).max() for leaf in theirs.values())
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-4, atol=1e-5 * largest, err_msg=name)


@pytest.mark.parametrize(
    ("name", "devices", "changes"),
    [
        ("sigmoid", 3, {"microbatch_size": 2}),
        ("infonce", 8, {"microbatch_size": 1, "mesh.fsdp": 4, "compute.remat": "full"}),
    ],
)
def test_every_raw_gradient_is_the_same_in_any_layout(plain, name, devices, changes):
    loss, found = gradients(make_trainer(devices, **{"loss.name": name} | changes))
    assert loss == pytest.approx(plain[name][0], rel=1e-5)
    assert found.keys() == plain[name][1].keys() >= {"log_scale"}
    assert_close(found, plain[name][1])


@pytest.mark.parametrize(
    ("devices", "changes", "stack"),
    [
        (4, {"microbatch_size": 2, "mesh.fsdp": 2, "freeze.patterns": "text/.*", "loss.tile_size": 4}, "image"),
        (3, {"microbatch_size": 4, "compute.remat": "dots"}, "text"),
        (1, {"microbatch_size": 8, "freeze.patterns": "image/.*|log_scale"}, "text"),
    ],
)
def test_a_tower_that_is_run_once_gets_the_same_gradient(plain, monkeypatch, devices, changes, stack):
    monkeypatch.setattr(costs, "FLOPS_PER_BYTE_SENT", 0)
    trainer = make_trainer(devices, **changes)
    loss, found = gradients(trainer)
    assert trainer.passes.run_once == f"{stack}_embeddings"
    assert loss == pytest.approx(plain["sigmoid"][0], rel=1e-5)
    assert_close(found, plain["sigmoid"][1])


@pytest.mark.slow
def test_a_tower_is_run_once_only_where_the_loss_allows_it_and_the_ring_is_cheap():
    def repeated_share(**changes):
        plan = siglip_jax.plan("siglip_b16", "v5e-8", {"microbatch_size": 64} | changes)
        return plan["repeated_flops_per_pair"] / plan["forward_flops_per_pair"]

    # The text tower has 64 of the 260 tokens.
    assert repeated_share() == pytest.approx(64 / 260, abs=0.02)
    assert repeated_share(batch_size=2**18) == 1
    assert repeated_share(**{"loss.name": "infonce"}) > 1


def test_the_step_masks_duplicates_and_learns_the_temperature(plain):
    encoder = siglip_jax.build("emoji", TINY)
    images, texts, _ = jax.jit(encoder.apply)(
        {"params": encoder.draw_params(0)}, BATCH["image"] / 127.5 - 1, BATCH["text"]
    )
    keys = BATCH["image_keys"][:, 0], BATCH["text_keys"][:, 0]
    loss, (*_, by_scale) = dense.infonce(images, texts, 10, keys)
    assert plain["infonce"][0] == pytest.approx(loss, rel=1e-5)
    assert plain["infonce"][1]["log_scale"] == pytest.approx(10 * by_scale, rel=1e-4)


def test_frozen_layers_have_no_gradient_no_state_and_no_backward_pass(plain):
    trainer = make_trainer(**{"freeze.image_layers": 1, "freeze.patterns": "text/.*", "microbatch_size": 12})
    found = gradients(trainer)[1]
    assert not [name for name in found if re.match("text|image/(patches|positions)", name)]
    assert_close(found, {name: leaf[1:] if "/blocks/" in name else leaf for name, leaf in plain["sigmoid"][1].items()})
    assert trees.count(trainer.state_shapes.optimizer) == 2 * trees.count(found) + 1
    program = trainer.step.lower(*trainer.abstract_arguments()).as_text(debug_info=True)
    assert "scatter" not in program.replace("scatter_", "")  # The gradient of the token table.


@pytest.mark.slow
def test_microbatches_keep_activation_memory_flat():
    def temporary_bytes(batch_size):
        trainer = make_trainer(
            batch_size=batch_size,
            total_examples=4096,
            microbatch_size=128,
            **{"model.image.resolution": 32, "loss.tile_size": 64},
        )
        return trainer.step.lower(*trainer.abstract_arguments()).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(512) < 1.3 * temporary_bytes(128)


def test_a_step_that_is_not_finite_is_not_applied_and_rate_zero_keeps_a_large_scale():
    trainer = make_trainer(**{"loss.initial_scale": 117})
    state, frozen = start(trainer)
    state, metrics = take_step(trainer, state, frozen, 0)
    assert metrics["applied"]
    assert math.exp(state.trained["log_scale"]) == pytest.approx(117)
    state.trained["bias"] += np.inf
    before = jax.tree.map(np.array, state)
    state, metrics = take_step(trainer, state, frozen, 0.1)
    assert not metrics["applied"]
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(state), before)


def test_the_schedule_is_one_curve_over_examples():
    rates = [Schedule(steps=10, peak=2, warmup=0.2)(step) for step in range(1, 11)]
    assert rates[:3] == pytest.approx([0.5, 1.5, 1 + math.cos(math.pi / 16)])
    assert rates == pytest.approx([Schedule(steps=30, peak=2, warmup=0.2)(3 * step - 1) for step in range(1, 11)])


@pytest.mark.parametrize(
    ("kind", "rates"),
    [
        ("constant", [1, 2, 2, 2, 2]),
        ("wsd", [1, 2, 2, 1.5, 0.5]),
        ("rsqrt", [1, 2 * (2 / 3) ** 0.5, 2 * (2 / 5) ** 0.5, 1.5 * (2 / 7) ** 0.5, 0.5 * (2 / 9) ** 0.5]),
    ],
)
def test_the_other_schedules_have_the_rates_worked_out_on_paper(kind, rates):
    schedule = Schedule.of(OptimizerConfig(schedule=kind, learning_rate=2, warmup=0.2, cooldown=20), 5, batch_size=10)
    assert list(map(schedule, range(1, 6))) == pytest.approx(rates)


def test_muon_orthogonalises_each_layer_alone_on_any_mesh_and_leaves_the_rest_to_adam():
    rng, mesh = np.random.default_rng(0), sharding.make_mesh(fsdp=4)
    # The layers' sizes differ, so a norm over the whole stack would show.
    stack = np.float32(rng.normal(size=(2, 32, 96)) * [[[1]], [[100]]])
    gradient = trees.from_names({"text/blocks/mlp/up/kernel": stack, "text/tokens": stack[0]})
    optimizer = make_optimizer(OptimizerConfig(name="muon", weight_decay=0, clip_norm=None), gradient)
    placed = jax.device_put(gradient, sharding.state_shardings(gradient, mesh))
    found = jax.jit(lambda own: optimizer.update(own, optimizer.init(own), own)[0])(placed)["text"]
    np.testing.assert_allclose(found["tokens"], np.sign(stack[0]), atol=1e-3)
    for layer, update in zip(np.float64(stack), found["blocks"]["mlp"]["up"]["kernel"], strict=True):
        left, values, right = np.linalg.svd(layer / np.linalg.norm(layer), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        np.testing.assert_allclose(update, 0.2 * 96**0.5 * left * values @ right, atol=1e-4)


@pytest.mark.slow
def test_a_muon_run_resumes_bit_for_bit(tiny, tmp_path):
    changes = {"optimizer.name": "muon", "optimizer.schedule": "wsd", "freeze.text_layers": 1, "mesh.fsdp": 2}
    siglip_jax.train("emoji", tmp_path, tiny | changes | {"checkpoint_every": 2, "data.eval": None})
    whole = siglip_jax.read_checkpoint(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/4")
    siglip_jax.resume(tmp_path)
    jax.tree.map(np.testing.assert_array_equal, siglip_jax.read_checkpoint(tmp_path), whole)


def test_layers_and_scalars_move_at_their_own_rates():
    changes = {"optimizer.layer_decay": 0.5, "freeze.text_layers": 1, "optimizer.weight_decay": 0}
    trainer = make_trainer(**changes | {"loss.bias_lr_multiplier": 30, "optimizer.name": "lion"})
    ones = optax.tree.ones_like(start(trainer)[0].trained)
    found = trees.by_name(trainer.optimizer.update(ones, trainer.optimizer.init(ones), ones)[0])
    assert found["image/blocks/mlp/up/kernel"][:, 0, 0].tolist() == [0.25, 0.5]
    assert found["text/blocks/mlp/up/bias"][:, 0].tolist() == [0.5]
    rates = {"image/positions": 0.125, "image/pool/probe": 1, "text/final_norm/bias": 1, "bias": 30, "log_scale": 1}
    assert {name: found[name].mean() for name in rates} == rates


def small_tree(seed):
    rng = np.random.default_rng(seed)
    return {"image": {"kernel": np.float32(rng.normal(size=(40, 32))), "bias": np.float32(rng.normal(size=32))}}


def directions(optimizer):
    state = optimizer.init(small_tree(0))
    for seed in (1, 2, 3):
        updates, state = jax.jit(optimizer.update)(small_tree(seed), state, small_tree(0))
    return updates["image"]


@pytest.mark.parametrize(("name", "theirs"), [("adamw", optax.adamw), ("lion", optax.lion)])
def test_the_optimisers_equal_optaxs_with_decay_on_kernels_only(name, theirs):
    reference = theirs(1.0, b1=0.9, b2=0.95, weight_decay=0.1, mask={"image": {"kernel": True, "bias": False}})
    expected = directions(optax.chain(optax.clip_by_global_norm(1), reference))
    found = directions(make_optimizer(OptimizerConfig(name=name, lr_multipliers=((".*/bias", 0.5),)), small_tree(0)))
    np.testing.assert_allclose(found["kernel"], -expected["kernel"], atol=1e-6)
    np.testing.assert_allclose(found["bias"], -0.5 * expected["bias"], atol=1e-6)


def test_adafactor_has_momentum_and_a_capped_beta2():
    found = directions(
        make_optimizer(OptimizerConfig(name="adafactor", weight_decay=0, clip_norm=None, beta2=0.5), small_tree(0))
    )
    squares = momentum = 0
    for step in (1, 2, 3):
        gradient, beta2 = small_tree(step)["image"]["kernel"], min(0.5, 1 - step**-0.8)
        squares = beta2 * squares + (1 - beta2) * gradient**2
        factored = squares.mean(axis=1, keepdims=True) * squares.mean(axis=0) / squares.mean()
        momentum = 0.9 * momentum + 0.1 * gradient / np.sqrt(factored)
    np.testing.assert_allclose(found["kernel"], momentum, atol=5e-3)
