"""What crosses between devices, read from the compiled step."""

import collections
import functools
import itertools
import math
import re
import types

import jax
import numpy as np
import optax
import pytest

import siglip_jax
from siglip_jax import sharding, tiling, trees
from siglip_jax.capacity import costs
from siglip_jax.config.loading import resolve
from siglip_jax.experiments.planning import trainer_without_data
from siglip_jax.losses import infonce_loss
from siglip_jax.ring_order import physical_cycle
from siglip_jax.training import compiler
from siglip_jax.training.sizing import Hardware
from tests import dense
from tests.samples import read_jsonl
from tests.training.test_hooks import GAP, TOKENS
from tests.training.test_step import assert_close

KINDS = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"


def traffic(program):
    """Numbers in the results of each kind of collective, with a loop's body counted for each turn."""
    bodies = {
        own[2]: (own[1], own[3])
        for own in re.finditer(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", program.as_text(), re.M | re.S)
    }

    def count(name):
        found = collections.Counter()
        for line in bodies[name][1].splitlines():
            if own := re.search(rf"= (.*?) ({KINDS})(?:-start)?\(", line):
                found[own[2]] += sum(
                    math.prod(map(int, re.findall(r"\d+", s))) for s in re.findall(r"\[([\d,]*)\]", own[1])
                )
            if own := re.search(r"(?:body|call\(.*to_apply)=%([\w.-]+)", line):
                turns = int(re.search(r'known_trip_count":\{"n":"(\d+)', line)[1]) if "body=" in line else 1
                found.update({kind: turns * size for kind, size in count(own[1]).items()})
        return found

    return count(next(name for name, (is_entry, _) in bodies.items() if is_entry))


def compiled(**changes):
    config = resolve(
        "emoji", {"compute.remat": "dots", "model.image.patch_size": 16, "optimizer.name": "adamw"} | changes
    )
    trainer = trainer_without_data(
        config, Hardware(functools.partial(sharding.make_mesh, devices=jax.devices()[:4]), 2**33)
    )
    return trainer, [program.lower(*arguments).compile() for program, arguments in trainer.programs()]


@pytest.mark.parametrize("changes", [{}, {"loss.name": "infonce", "terms": [TOKENS]}, {"compute.feed": "microbatch"}])
@pytest.mark.slow
def test_gradients_cross_devices_once_a_step(monkeypatch, changes):
    monkeypatch.setattr(costs, "FLOPS_PER_BYTE_SENT", 0)
    trainer, programs = compiled(batch_size=64, microbatch_size=2, **changes)
    *earlier, last = (traffic(program)["all-reduce"] for program in programs)
    assert (trainer.passes.microbatches, bool(trainer.passes.run_once)) == (8, not changes)
    assert sum(earlier) < 10
    assert last == pytest.approx(trainer.workload.trained_parameters, rel=0.01)
    assert costs.bytes_sent(trainer.workload, trainer.execution)["gradients"] == pytest.approx(
        4 * last * 2 * 3 / 4, rel=0.01
    )


@pytest.mark.parametrize(("fsdp", "microbatches"), [(4, 1), (2, 2)])
@pytest.mark.slow
def test_under_fsdp_weights_move_and_activations_do_not(capfd, fsdp, microbatches):
    few, many = (
        traffic(compiled(batch_size=4 * rows * microbatches, microbatch_size=rows, **{"mesh.fsdp": fsdp})[1][0])
        for rows in (2, 64)
    )
    assert (few.pop("collective-permute"), many.pop("collective-permute")) == tuple(
        pytest.approx(4 * rows * microbatches * (2 * 64 + 5))
        for rows in (2, 64)  # Texts, their gradients and their keys.
    )
    assert few == many
    assert "all-gather" in few and "all-to-all" not in few
    assert "rematerialization" not in capfd.readouterr().err


@pytest.mark.parametrize("sides", [(2, 2, 1), (2, 4, 1), (8, 8, 1), (16, 16, 1), (2, 2, 4), (4, 4, 12)])
@pytest.mark.parametrize(("slices", "cores"), [(1, 1), (2, 2)])
def test_the_ring_joins_physical_neighbours(sides, slices, cores):
    chips = [
        types.SimpleNamespace(slice_index=own, coords=point)
        for own, point, _ in itertools.product(range(slices), np.ndindex(sides), range(cores))
    ]
    np.random.default_rng(0).shuffle(chips)
    order = physical_cycle(chips)
    hops = [(chips[a], chips[b]) for a, b in zip(order, np.roll(order, -1), strict=True)]
    inside = [np.abs(np.subtract(a.coords, b.coords)).sum() for a, b in hops if a.slice_index == b.slice_index]
    assert (sorted(order), max(inside), len(hops) - len(inside)) == (list(range(len(chips))), 1, slices * (slices > 1))


def test_the_loss_follows_that_order_with_the_same_result(monkeypatch):
    monkeypatch.setattr(tiling, "ring_order", lambda _: (0, 2, 3, 1))
    images, texts = np.float32(np.random.default_rng(0).normal(0, 0.4, (2, 12, 6)))
    mesh = sharding.make_mesh(fsdp=2, devices=jax.devices()[:4])
    program = jax.jit(jax.value_and_grad(lambda texts: infonce_loss(images, texts, 5.0, mesh))).lower(texts).compile()
    assert {
        frozenset(re.findall(r"\d,\d", pairs)) for pairs in re.findall(r"source_target_pairs=(\S+)", program.as_text())
    } == {frozenset(["0,2", "2,3", "3,1", "1,0"])}
    loss, (_, by_text, _) = dense.infonce(images, texts, 5.0)
    assert program(texts)[0] == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(program(texts)[1], by_text, atol=1e-5)


def test_overlap_options_that_the_compiler_lacks_are_dropped_and_the_users_flags_win(monkeypatch):
    mesh = sharding.make_mesh()
    monkeypatch.setitem(compiler._OVERLAP, "cpu", compiler._OVERLAP["tpu"] | compiler._OVERLAP["gpu"])
    assert compiler.compiler_options(mesh, "float32").keys() == {"optimization_level"}
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_latency_hiding_scheduler=false")
    assert not compiler.compiler_options(mesh, "float32")


@pytest.mark.parametrize("changes", [{}, {"terms": [GAP, TOKENS], "mesh.fsdp": 2, "freeze.image_layers": 1}])
@pytest.mark.slow
def test_feeding_from_the_host_trains_as_the_whole_batch_does(tiny, tmp_path, changes):
    changes = tiny | changes | {"data.eval": None, "optimizer.transform": optax.identity(), "data.augment.flip": True}
    siglip_jax.train("emoji", tmp_path / "whole", changes)
    siglip_jax.train("emoji", tmp_path / "fed", changes | {"microbatch_size": 1, "compute.feed": "microbatch"})
    whole, fed = (read_jsonl(tmp_path / name / "metrics.jsonl") for name in ("whole", "fed"))
    for key in whole[0].keys() - {"examples_per_second", "data_wait"}:
        assert [row[key] for row in fed] == pytest.approx([row[key] for row in whole], rel=1e-4), key
    assert_close(*(trees.by_name(siglip_jax.read_checkpoint(tmp_path / name)) for name in ("fed", "whole")))


@pytest.mark.slow
def test_when_fed_from_the_host_device_memory_grows_only_with_the_embeddings():
    def most(batch_size):
        changes = {"batch_size": batch_size, "microbatch_size": 16, "compute.feed": "microbatch", "loss.tile_size": 64}
        sizes = [program.memory_analysis() for program in compiled(**changes, **{"model.image.resolution": 64})[1]]
        return max(
            s.argument_size_in_bytes + s.temp_size_in_bytes + s.output_size_in_bytes - s.alias_size_in_bytes
            for s in sizes
        )

    assert 0 < (most(2**16) - most(2**15)) / 2**13 < 8 * 64 * 4 < 64 * 64 * 3


@pytest.mark.slow
def test_a_batch_of_a_million_fits_four_chips_only_when_fed_from_the_host():
    plan = siglip_jax.plan("siglip_b16", "v5e-4", {"batch_size": 2**20})
    assert (plan["fits"], plan["feed"], plan["microbatch_size"] >= 16) == (True, "microbatch", True)
    # One batch of 32,768 pictures on each chip would fit, and the four that are there at once do not.
    whole = siglip_jax.plan("siglip_b16", "v5e-4", {"batch_size": 2**17, "compute.feed": "batch"})
    assert (whole["fits"], "compute.feed=microbatch" in whole["advice"]) == (False, True)
