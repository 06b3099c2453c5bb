import dataclasses
import shutil

import jax
import numpy as np
import pytest

import siglip_jax
from siglip_jax.config.loading import resolve
from siglip_jax.config.stages import Stages
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.models.dual_encoder import DualEncoder
from siglip_jax.models.positions import resize_grid
from siglip_jax.tasks.registry import make_task
from tests.models.test_towers import IDS, PIXELS, architecture, noisy_params
from tests.samples import read_jsonl

STAGES = [{"until": 0.25, "resolution": 8, "text_length": 4}, {"until": 72, "drop_patches": 0.5}]


def encode(shape, params, tower, inputs, **options):
    return jax.jit(lambda params: DualEncoder(shape).bind({"params": params}).encode(tower, inputs, **options))(params)


@pytest.mark.parametrize("style", ["siglip", "clip"])
def test_dropped_patches_and_small_pictures_equal_a_mask_and_a_small_model(style):
    shape, kept = architecture(style=style), np.array([[0, 5, 6, 15], [1, 2, 3, 4], [3, 7, 8, 12]])
    params, mask = noisy_params(DualEncoder(shape)), (kept[..., None] == np.arange(16)).any(axis=1)
    np.testing.assert_allclose(
        encode(shape, params, "image", PIXELS, kept=kept), encode(shape, params, "image", PIXELS, mask=mask), atol=2e-6
    )
    table, pixels = params["image"]["positions"], PIXELS[:, :24, :24]
    table = np.concatenate([table[:-16], resize_grid(table[-16:].reshape(4, 4, -1), 3, 3).reshape(9, -1)])
    small = dataclasses.replace(shape, image=dataclasses.replace(shape.image, resolution=24))
    np.testing.assert_allclose(
        encode(shape, params, "image", pixels, any_size=True),
        encode(small, params | {"image": params["image"] | {"positions": table}}, "image", pixels),
        atol=2e-6,
    )


def test_a_short_text_is_the_long_one_without_its_middle():
    shape, mask = architecture(), np.tile(np.isin(np.arange(16), [0, 1, 2, 3, 15]), (3, 1))
    params = noisy_params(DualEncoder(shape))
    np.testing.assert_allclose(
        encode(shape, params, "text", IDS[:, mask[0]], any_size=True),
        encode(shape, params, "text", IDS, mask=mask),
        atol=2e-6,
    )


def test_each_stage_has_its_sizes_and_patches_depend_on_the_position_alone(tiny, trained):
    config = resolve("emoji", tiny | {"stages": STAGES, "tokenizer": str(trained)})
    stages = Stages(config, 4)
    assert list(stages.steps.values()) == [1, 2, 1]
    task = make_task(config, data := TrainingSet(config.data))
    maker = task.examples(data, None, None)
    for last, stage in zip((1, 3, 4), stages.steps, strict=True):
        rows = maker(range(24 * last - 24, 24 * last)).arrays
        assert {name: own.shape[1:] for name, own in rows.items()} == {
            name: own.shape for name, own in task.at_stage(stage).example().items()
        }
    short, dropped, full = (maker(range(24 * step, 24 * step + 24)).arrays for step in (0, 1, 3))
    assert (short["image"].shape[1], full["image"].shape[1], "image_patches" in full) == (8, 16, False)
    assert (short["text"] == task.tokenizer.eos_id).any(axis=1).all()
    assert len({tuple(row) for row in dropped["image_patches"]}) == 6  # Every pair of the four.
    np.testing.assert_array_equal(maker([40, 29]).arrays["image_patches"], dropped["image_patches"][[16, 5]])


@pytest.mark.slow
def test_a_staged_and_averaged_run_resumes_anywhere_and_is_the_same_in_any_layout(tiny, tmp_path):
    changes = tiny | {"stages": STAGES, "checkpoint_every": 1, "keep_checkpoints": 4, "data.eval": None}
    changes |= {"optimizer.ema_decay": 0.5, "freeze.text_layers": 1}
    siglip_jax.train("emoji", tmp_path / "a", changes)
    whole, rows = siglip_jax.read_checkpoint(tmp_path / "a"), read_jsonl(tmp_path / "a/metrics.jsonl")
    latest = [siglip_jax.read_checkpoint(f"{tmp_path}/a@{step}", "state")["latest_weights"] for step in (1, 2, 3, 4)]
    np.testing.assert_allclose(
        whole["image"]["positions"],
        np.average([own["image"]["positions"] for own in latest], axis=0, weights=[1, 2, 4, 8]),
        atol=1e-6,
    )
    for first_lost in (3, 2):
        for step in range(first_lost, 5):
            shutil.rmtree(tmp_path / f"a/checkpoints/{step}")
        siglip_jax.resume(tmp_path / "a")
        jax.tree.map(np.testing.assert_array_equal, siglip_jax.read_checkpoint(tmp_path / "a"), whole)
    layout = {"microbatch_size": 1, "mesh.fsdp": 2, "compute.feed": "microbatch", "data.workers": 2}
    siglip_jax.train("emoji", tmp_path / "b", changes | layout)
    for ours, theirs in zip(read_jsonl(tmp_path / "b/metrics.jsonl"), rows, strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-3)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"until": 0.5}, {"until": 24}], "no later than"),
        ([{"until": 500}], "after the run"),
        ([{"until": 0.5, "resolution": 32}], "from one patch"),
        ([{"until": 0.5, "text_length": 9}], "too long"),
        ([{"until": 0.5, "size": 8}], "stages"),
    ],
)
def test_impossible_stages_are_refused(tiny, stages, message):
    with pytest.raises(siglip_jax.UserError, match=message):
        siglip_jax.plan("emoji", "h100-1", tiny | {"stages": str(stages)})


@pytest.mark.slow
def test_a_plan_counts_stages_a_teacher_and_muon(tiny, trained):
    def plan(**changes):
        return siglip_jax.plan("emoji", "h100-1", tiny | changes)

    full, small = plan(), plan(**{"model.image.resolution": 8, "model.text.length": 4})
    mixed = (small["flops_per_pair"] + 3 * full["flops_per_pair"]) / 4
    assert plan(stages=STAGES[:1])["flops_per_pair"] == pytest.approx(mixed, rel=1e-6)
    assert 0.75 < plan(drop_patches=0.5)["flops_per_pair"] / full["flops_per_pair"] < 0.9
    taught = plan(**{"distill.teacher": str(trained)})
    assert taught["flops_per_pair"] == full["flops_per_pair"] + full["forward_flops_per_pair"] + 24 * 8 * 32
    # Five blocks with the pooling head, each with four 32 x 32 matrices and two of 32 x 128, for five iterations.
    products = 5 * 5 * (4 * 6 * 32**3 + 2 * (4 * 32 * 32 * 128 + 2 * 32**3))
    assert plan(**{"optimizer.name": "muon"})["optimizer_flops_per_pair"] == products // 24
