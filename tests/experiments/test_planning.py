import functools
import json
import re
import types

import jax
import numpy as np
import pytest

from siglip_jax import ExampleTerm, UserError, sharding
from siglip_jax.capacity.chips import Topology
from siglip_jax.config.loading import named_configs, resolve
from siglip_jax.evaluation.ranks import sharded_ranks
from siglip_jax.experiments.grid import check_budgets, expand
from siglip_jax.experiments.planning import imagined, lower, trainer_without_data
from siglip_jax.tiling import Ring
from siglip_jax.training.sizing import Hardware


def products(program):
    return [line for line in program.as_text().splitlines() if "stablehlo.dot_general" in line]


def test_the_plan_of_b16_has_the_published_figures(siglip):
    status, output, _ = siglip("plan", "siglip_b16", "--topology", "v5e-256", "--json")
    plan = json.loads(output)
    assert (status, plan["fits"], plan["hosts"]) == (0, True, 64)
    assert (round(plan["parameters"] / 1e6, 2), round(plan["forward_flops_per_pair"] / 1e9, 2)) == (203.16, 46.44)
    assert plan["hours"] == pytest.approx(9e9 * 3 * 46.44e9 / (0.4 * 256 * 197e12) / 3600, rel=0.01)


@pytest.mark.parametrize(
    ("name", "topology"), [("siglip_so400m", "2xv6e-64"), ("siglit", "v4-8"), ("clip_b16", "v5p-32")]
)
def test_each_recipe_lowers_for_a_tpu_in_bfloat16(name, topology):
    trainer = trainer_without_data(resolve(name), imagined(Topology.parse(topology)))
    (program,) = lower(trainer)
    assert "collective_permute" in program.as_text()
    assert all("HIGHEST" in line for line in products(program) if "bf16" not in line)
    assert any("bf16" in line for line in products(program))
    assert {leaf.dtype for leaf in jax.tree.leaves(trainer.state_shapes.trained)} == {np.dtype(np.float32)}


@pytest.mark.slow
def test_siglip_2s_recipe_fits_a_tpu_and_lowers_with_and_without_its_late_terms(siglip):
    assert json.loads(siglip("plan", "siglip2_b16", "--topology", "v5e-256", "--json")[1])["fits"]
    early, late = lower(trainer_without_data(resolve("siglip2_b16"), imagined(Topology.parse("v5e-256"))))
    assert len(products(early)) < len(products(late))
    assert all("HIGHEST" in line for line in products(late) if "bf16" not in line)


def test_float32_and_evaluation_ask_a_tpu_for_full_precision_and_the_loss_follows_its_field():
    hardware = imagined(Topology.parse("v5e-4"))
    trainer = trainer_without_data(
        resolve("emoji", {"compute.dtype": "float32", "loss.precision": "default"}), hardware
    )
    assert sum("HIGHEST" not in line for line in products(*lower(trainer))) == 3  # The sigmoid loss's three.
    side = tuple(
        jax.ShapeDtypeStruct(*like, sharding=sharding.row_sharding(trainer.mesh))
        for like in (((8, 4), "float32"), ((8,), "int32"))
    )
    ranks = sharded_ranks.trace(Ring(4, trainer.mesh.axis_names), trainer.mesh, side, side).lower(
        lowering_platforms=("tpu",)
    )
    assert ["HIGHEST" in line for line in products(ranks)] == [True, True]


def test_a_run_that_does_not_fit_says_what_to_change_and_then_fits(siglip):
    command = "plan", "siglip_b16", "--topology", "h100-8", "--config.microbatch_size=4096", "--json"
    status, output, errors = siglip(*command)
    assert (status, json.loads(output)["fits"]) == (2, False)
    assert siglip(*command, *re.findall(r"--config\.[\w.]+=\w+", errors))[0] == 0


@pytest.mark.parametrize("name", [name for name in named_configs() if resolve(name).sweep.topology])
def test_every_cell_of_the_papers_sweeps_has_a_useful_microbatch_on_its_topology(name):
    points = expand(name)
    check_budgets(points)
    topology = Topology.parse(points[0].config.sweep.topology)
    for point in points:
        trainer = trainer_without_data(point.config, imagined(topology))
        # The chooser falls back to 1 where nothing fits.
        assert trainer.execution.microbatch_size >= min(32, point.config.batch_size // topology.chips), point.label


@pytest.mark.parametrize(
    "changes", [{}, {"terms": [ExampleTerm("size", lambda out, _: out["image_tokens"].var((1, 2)))]}]
)
@pytest.mark.slow
def test_the_chosen_layout_fits_by_the_compilers_figure_and_wastes_no_half(changes):
    available = 2**28

    def compiled(**more):
        config = resolve("emoji", {"batch_size": 2048, "compute.remat": "dots"} | changes | more)
        trainer = trainer_without_data(
            config, Hardware(functools.partial(sharding.make_mesh, devices=jax.devices()[:1]), available)
        )
        sizes = trainer.step.lower(*trainer.abstract_arguments()).compile().memory_analysis()
        return trainer.execution.microbatch_size, sizes.argument_size_in_bytes + sizes.temp_size_in_bytes

    size, needed = compiled()
    assert needed < available < compiled(microbatch_size=4 * size)[1]


def test_topologies_count_chips_as_their_vendor_does():
    assert [(t.chips, t.hosts) for t in map(Topology.parse, ("v4-64", "v5litepod-8", "2xv5e-16", "h100-16"))] == [
        (32, 8),
        (8, 1),
        (32, 8),
        (16, 2),
    ]
    with pytest.raises(UserError, match="nearest sizes are 64 and 128"):
        Topology.parse("v5e-100")


def test_fsdp_stays_inside_a_slice_and_the_ring_leaves_each_slice_once(monkeypatch):
    chips = [
        types.SimpleNamespace(
            platform="tpu",
            device_kind="TPU v5 lite",
            slice_index=i % 2,
            id=i,
            process_index=i % 2,
            core_on_chip=0,
            coords=(i // 2 % 4, i // 8, 0),
        )
        for i in range(32)
    ]
    monkeypatch.setattr(sharding, "Mesh", lambda grid, *_, **__: grid)
    slices = np.vectorize(lambda chip: chip.slice_index)(sharding.make_mesh(fsdp=4, devices=chips))
    assert slices.tolist() == [[0] * 4] * 4 + [[1] * 4] * 4


@pytest.mark.parametrize(
    ("topology", "chips", "devices", "teraflops"),
    [
        ("tpu7x-16", 8, 16, 2307),
        ("a100-8", 8, 8, 312),
        ("h200-2", 2, 2, 989.4),
        ("b200-16", 16, 16, 2250),
        ("l4-4", 4, 4, 121),
    ],
)
def test_chip_hours_and_cost_follow_the_chips_peak(siglip, topology, chips, devices, teraflops):
    plan = json.loads(siglip("plan", "emoji", "--topology", topology, "--price=2.5", "--json")[1])
    assert (plan["chips"], plan["mesh_data"] * plan["mesh_fsdp"]) == (chips, devices)
    chip_hours = 102_400 * (plan["flops_per_pair"] + plan["optimizer_flops_per_pair"]) / (0.4 * teraflops * 1e12) / 3600
    assert (plan["chip_hours"], plan["cost"]) == pytest.approx((chip_hours, 2.5 * chip_hours))
