"""SigLIP 2's terms against dense float64 formulas, and the run against other layouts."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
import scipy.special

import siglip_jax
from siglip_jax import UserError, read_checkpoint, sharding, trees
from siglip_jax.config.loading import resolve
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.tasks.registry import make_task
from siglip_jax.tasks.siglip2.decoding import in_parallel
from siglip_jax.training.hooks import Hooks
from siglip_jax.training.sizing import Hardware
from siglip_jax.training.step import Trainer
from tests import samples
from tests.samples import read_jsonl
from tests.training.test_step import assert_close

RECIPE = {
    "task": "siglip2",
    "model.image.patch_size": 4,
    "model.image.depth": 1,
    "model.text.depth": 1,
    **{
        f"siglip2.{name}": value
        for name, value in {
            **{"box_bins": 8, "distill_from": 0.5, "local_views": 2, "prototypes": 21, "head_width": 16},
            **{"head_dim": 8, "teacher_decay": 0.7, "centre_decay": 0.6},
        }.items()
    },
}
EOS, WORDS = 1, 320


@pytest.fixture(scope="module")
def recipe(tiny, pairs, tmp_path_factory):
    """The yellow dots have no box."""
    rows = read_jsonl(pairs / "train.jsonl")[::2]
    for row in rows:
        colour, place = row["caption"].split()
        boxes = [{"phrase": colour, "box": [side / 32 for side in samples.PLACES[place]]}]
        row |= {"image": str(pairs / row["image"]), "boxes": boxes * (colour != "yellow")}
    return tiny | RECIPE | {"data.train": str(samples.write_jsonl(tmp_path_factory.mktemp("boxes") / "t.jsonl", rows))}


def late_step(settings, devices=1):
    """A trainer, a state in which the teacher differs from the student, and the third of four batches."""
    config = resolve("emoji", settings)
    task = make_task(config, data := TrainingSet(config.data))
    task.tokenizer = task.readers(data)[0]
    hardware = Hardware(lambda fsdp: sharding.make_mesh(fsdp=fsdp, devices=jax.devices()[:devices]), 2**32)
    trainer, rng = Trainer(config, task, Hooks(), 4, hardware), np.random.default_rng(0)
    state, fixed = trainer.start(task.initial_params(trainer.mesh))

    def noisy(tree):
        return jax.tree.map(
            lambda x: jax.device_put((x + rng.normal(0, 0.1, x.shape)).astype(x.dtype), x.sharding), tree
        )

    state = state._replace(trained=noisy(state.trained), extra=noisy(state.extra))
    return trainer, state, fixed, task.examples(data, None, None)(range(48, 72)).arrays


def values_and_gradients(trainer, state, fixed, batch):
    batch = jax.device_put(batch, sharding.row_sharding(trainer.mesh))
    return jax.device_get(jax.jit(trainer.values_and_gradients)(state, fixed, batch, 3))


@pytest.fixture(scope="module")
def step(recipe):
    made = late_step(recipe)
    return *made, *values_and_gradients(*made)


def in_float64(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def norm(x, own):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * own["scale"] + own["bias"]


def linear(x, own):
    return x @ own["kernel"] + own["bias"]


def attention(x, context, own, seen=True):
    q, k, v = (
        linear(y, own[name]).reshape(len(y), 2, -1) for y, name in ((x, "query"), (context, "key"), (context, "value"))
    )
    scores = np.where(seen, np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1]), -np.inf)
    return linear(np.einsum("hqk,khd->qhd", scipy.special.softmax(scores, -1), v).reshape(len(x), -1), own["out"])


def block(x, blocks, context=None, seen=True):
    own = jax.tree.map(lambda stack: stack[0], blocks)
    x = x + attention(y := norm(x, own["attention_norm"]), y, own["attention"], seen)
    if context is not None:
        x = x + attention(norm(x, own["cross_attention_norm"]), context, own["cross_attention"])
    return x + linear(gelu(linear(norm(x, own["mlp_norm"]), own["mlp"]["up"])), own["mlp"]["down"])


def image_tokens(tower, pixels, positions=None, masked=(), mask_token=0):
    side = len(pixels) // 4
    x = linear((pixels / 127.5 - 1).reshape(side, 4, side, 4, 3).swapaxes(1, 2).reshape(side**2, -1), tower["patches"])
    x[list(masked)] = mask_token
    return norm(
        block(x + (tower["positions"] if positions is None else positions), tower["blocks"]), tower["final_norm"]
    )


def pooled(tower, tokens):
    own = tower["pool"]
    x = attention(own["probe"], tokens, own["attention"])
    return x + linear(gelu(linear(norm(x, own["mlp_norm"]), own["mlp"]["up"])), own["mlp"]["down"])


def decoder_loss(own, context, start, given, wanted, parallel=False):
    ids, specials = [*given, *wanted], len(own["output"])
    inputs = [specials + 3] * 8 if parallel else [specials + start, *ids[:-1]]
    x = own["tokens"][inputs] + own["positions"][: len(inputs)]
    x = norm(block(x, own["blocks"], context, parallel or np.tri(len(x), dtype=bool)), own["final_norm"])
    log_probabilities = scipy.special.log_softmax(x @ own["output"].T + own["output_bias"], -1)
    return -np.mean(log_probabilities[range(len(given), len(ids)), wanted])


def through_eos(ids):
    return ids.tolist()[: ids.tolist().index(EOS) + 1]


def test_the_decoders_terms_equal_a_dense_formula(step):
    _, state, _, batch, values, _ = step
    params, parallel, losses = in_float64(state.trained), np.asarray(in_parallel(batch, 0.5)), {}
    for row, box in enumerate(batch["box"]):
        decoder = params["captioner"], image_tokens(params["image"], batch["image"][row])
        own = {"caption": decoder_loss(*decoder, 0, [], through_eos(batch["text"][row]), parallel[row])}
        if box.any():
            phrase, coordinates = through_eos(batch["phrase"][row]), [WORDS + min(int(8 * x), 7) for x in box]
            own |= {
                "box": decoder_loss(*decoder, 1, phrase, coordinates),
                "phrase": decoder_loss(*decoder, 2, coordinates, phrase),
            }
        losses = {name: [*losses.get(name, ()), *([own[name]] if name in own else ())] for name in losses | own}
    assert 0 < parallel.sum() < 24 and 0 < len(losses["box"]) < 24
    assert {name: values[name] for name in losses} == pytest.approx(
        {name: np.mean(own) for name, own in losses.items()}, rel=1e-5
    )


def head_logits(own, x):
    for number in range(3):
        x = (gelu(x) if number else x) @ own[f"weights_{number}"] + own[f"bias_{number}"]
    return (x / np.linalg.norm(x, axis=1, keepdims=True)) @ (
        own["prototypes"].T / np.linalg.norm(own["prototypes"], axis=1)
    )


def test_self_distillation_and_its_teacher_equal_a_dense_formula(step):
    from siglip_jax.models.positions import resize_grid

    trainer, state, fixed, batch, values, _ = step
    student, (centres, teacher) = in_float64(state.trained), in_float64(state.extra["teacher"]).values()
    small = resize_grid(student["image"]["positions"].reshape(4, 4, -1), 2, 2).reshape(4, -1)
    logits = {"consistency": [], "masked": []}
    for whole, parts, masked in zip(batch["global_view"], batch["local_views"], batch["masked_patches"], strict=True):
        taught = image_tokens(teacher["image"], whole)
        views = np.concatenate(
            [pooled(student["image"], image_tokens(student["image"], part, small)) for part in parts]
        )
        guessed = image_tokens(student["image"], whole, None, masked, student["mask_token"])
        for name, pair in (
            ("consistency", (views, pooled(teacher["image"], taught))),
            ("masked", (guessed[masked], taught[masked])),
        ):
            logits[name].append(
                [head_logits(model[f"{name}_head"], x) for model, x in zip((student, teacher), pair, strict=True)]
            )
    after, _ = trainer.step(
        jax.tree.map(np.array, state), fixed, batch, np.zeros((1, 3), np.int32), np.float32(0.01), np.int32(3)
    )
    for name, rows in logits.items():
        own, taught = map(np.array, zip(*rows, strict=True))
        wanted = scipy.special.softmax((taught - centres[name]) / 0.04, -1)
        assert values[name] == pytest.approx(
            -(wanted * scipy.special.log_softmax(own / 0.1, -1)).sum(-1).mean(), rel=2e-5
        )
        np.testing.assert_allclose(
            after.extra["teacher"]["centres"][name], 0.6 * centres[name] + 0.4 * taught.mean((0, 1)), atol=1e-5
        )
    assert len(set(batch["masked_patches"][0])) == 8
    followed = {part: after.trained[part] for part in teacher}
    expected = jax.tree.map(lambda old, new: 0.7 * old + 0.3 * new, teacher, in_float64(followed))
    assert_close(trees.by_name(after.extra["teacher"]["params"]), trees.by_name(expected))
    weights = {"sigmoid": 1, "caption": 1, "box": 1, "phrase": 1, "consistency": 0.25, "masked": 0.0625}
    assert values["loss"] == pytest.approx(sum(weight * values[name] for name, weight in weights.items()))


@pytest.mark.slow
def test_every_gradient_is_the_same_on_a_mesh_with_microbatches(step, recipe):
    values, gradients = values_and_gradients(*late_step(recipe | {"microbatch_size": 2, "mesh.fsdp": 2}, devices=4))
    assert_close(values, step[4])
    assert_close(trees.by_name(gradients), trees.by_name(step[5]))


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("siglip2")
    settings = {"total_examples": 24 * 240, "siglip2.distill_from": 24 * 236, "checkpoint_every": 2000}
    siglip_jax.train(
        "emoji",
        folder,
        recipe | settings | {"optimizer.learning_rate": 0.01, "optimizer.schedule": "wsd", "optimizer.cooldown": 0.03},
    )
    return folder


@pytest.mark.slow
def test_a_run_resumes_across_the_late_start_when_fed_from_the_host(run, tmp_path):
    moved = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(moved / "checkpoints/240")
    state = read_checkpoint(moved, "state")["teacher"]["params"]["image"]
    jax.tree.map(np.testing.assert_array_equal, state, read_checkpoint(moved)["image"])
    siglip_jax.resume(moved, {"microbatch_size": 1, "compute.feed": "microbatch"})
    ours, theirs = (read_jsonl(folder / "metrics.jsonl")[-6:] for folder in (moved, run))
    assert [row["consistency"] > 0 for row in ours] == [False] * 2 + [True] * 4
    # A learnt term's loss is the difference of two logits near 10, which float32 holds to 1e-6.
    for name in ("caption", "box", "consistency", "masked"):
        assert [row[name] for row in ours] == pytest.approx([row[name] for row in theirs], rel=2e-3, abs=1e-6)


@pytest.mark.slow
def test_the_decoder_captions_and_locates_and_an_export_leaves_it_out(run, pairs, recipe, siglip, tmp_path):
    photo, model = pairs / "images/test-red-left-0.png", siglip_jax.load(run)
    assert siglip("generate", run, "--image", photo)[:2] == (0, "red left\n")
    box = [float(side) for side in model.generate(photo, "red")[0].text.split()]
    assert box == pytest.approx([side / 32 for side in samples.PLACES["left"]], abs=1 / 8)
    exported = siglip_jax.load(siglip_jax.export(run, tmp_path / "out"))
    assert exported.params.keys() == model.params.keys() - {"captioner"}
    np.testing.assert_allclose(exported.logits(photo, ["red left"]), model.logits(photo, ["red left"]), atol=1e-5)
    with pytest.raises(UserError, match=r"decoder|vision-language"):
        siglip_jax.generate(exported, photo)

    task = make_task(
        config := resolve("emoji", recipe | {"init_from": str(tmp_path / "out")}), TrainingSet(config.data)
    )
    params = task.initial_params(model.mesh)
    jax.tree.map(np.testing.assert_array_equal, params["image"], model.params["image"])
    assert not np.any(params["captioner"]["output"]) and "masked_head" in params


def test_each_part_is_a_switch(recipe):
    def parts(**changes):
        config = resolve("emoji", recipe | {f"siglip2.{name}": 0 for name in changes})
        task = make_task(config, TrainingSet(config.data))
        late = task.at_stage(dataclasses.replace(task.stage, is_late=bool(task.late_from)))
        return [term.name for term in task.terms()], task.shapes().keys() | late.example().keys()

    names, arrays = parts(box_weight=0, consistency_weight=0)
    assert names == ["sigmoid", "caption", "masked"]
    assert not arrays & {"box", "local_views", "consistency_head"}
    names, arrays = parts(box_weight=0, caption_weight=0, consistency_weight=0, masked_weight=0)
    assert names == ["sigmoid"]
    assert not arrays & {"captioner", "mask_token", "global_view"}
    with pytest.raises(UserError, match="Boxes do not follow"):
        make_task(config := resolve("emoji", recipe | {"data.augment.flip": True}), TrainingSet(config.data))
