import json
import shutil

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import siglip_jax
from siglip_jax import sharding, trees
from siglip_jax.config.loading import resolve
from siglip_jax.data.sources import open_source
from siglip_jax.data.training_set import TrainingSet
from siglip_jax.models.language import answers
from siglip_jax.tasks.caption import base
from siglip_jax.tasks.registry import make_task
from siglip_jax.training.hooks import Hooks
from siglip_jax.training.sizing import Hardware
from siglip_jax.training.step import Trainer
from tests.language.checkpoints import said
from tests.language.test_captioning import RESAMPLER, weights
from tests.samples import flags, read_jsonl, write_jsonl
from tests.training.test_step import assert_close


@pytest.fixture(scope="module")
def tuning(captioner, conversations):
    """LLaVA's second stage, after the first."""
    data = {"data.train": str(conversations / "train.json"), "data.eval": str(conversations / "test.json")}
    sizes = {"epochs": 10, "log_every": 1, "checkpoint_every": 100, "keep_checkpoints": 2, "data.holdout": 0}
    return data | sizes | {"init_from": str(captioner), "optimizer.learning_rate": 0.01}


@pytest.fixture(scope="module")
def tuned(tuning, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    siglip_jax.train("finetune_vlm", folder, tuning)
    return folder


def changed_parts(first, second):
    first, second = weights(first), weights(second)
    return {name.partition("/")[0] for name in first if not np.array_equal(first[name], second[name])}


def test_the_decoder_learns_to_answer_each_turn(siglip, tuned, captioner, pairs, tmp_path):
    last, before = read_jsonl(tuned / "metrics.jsonl")[-1], json.loads((tuned / "before.json").read_text())
    assert before["exact_match"] < 0.1 < 0.7 < last["exact_match"]
    assert changed_parts(tuned, captioner) == {"projector", "decoder"}
    (tmp_path / "turns.json").write_text(json.dumps(said("at\n<image>", "left")))
    asked = "--image", pairs / "images/test-red-left-0.png", "--conversation", tmp_path / "turns.json", "--prompt=hue"
    assert siglip("generate", tuned, *asked)[:2] == (0, "a red dot\n")


def test_the_scores_are_those_of_each_answer_after_its_own_prompt(tuned, captioner, conversations):
    model, losses, matches = siglip_jax.load(captioner, mesh=sharding.make_mesh(devices=jax.devices()[:1])), [], []
    for row in json.loads((conversations / "test.json").read_text()):
        turns, are_right = row["conversations"], []
        for end in range(1, len(turns), 2):
            prompt, answer = (
                model.prepare(row.get("image", []), turns[:end]),
                model.chat.answer_ids(turns[end]["value"]),
            )
            whole = prompt._replace(ids=np.r_[prompt.ids, answer], view=np.r_[prompt.view, [-1] * len(answer)])
            logits = np.float64(model.logits([whole])[0][-len(answer) - 1 : -1])
            losses += list(-log_softmax(logits, axis=1)[range(len(answer)), answer])
            are_right.append(logits.argmax(axis=1).tolist() == answer)
        matches.append(all(are_right))
    expected = {"answer_loss": np.mean(losses), "exact_match": np.mean(matches), "num_conversations": 48}
    assert siglip_jax.evaluate(model, captions=conversations / "test.json") == pytest.approx(expected, rel=1e-5)
    assert json.loads((tuned / "before.json").read_text()) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit(tuned, tuning, tmp_path, monkeypatch):
    shutil.copytree(tuned, tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/120")
    monkeypatch.setattr(base, "Blueprint", None)
    siglip_jax.resume(tmp_path / "run")
    assert not changed_parts(tmp_path / "run", tuned)


@pytest.mark.slow
def test_pixels_microbatches_and_fsdp_train_as_kept_tokens_do(tuned, tuning, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "MAX_KEPT_BYTES", 0)
    layout = {"microbatch_size": 1, "mesh.fsdp": 2, "chat.length": 40, "data.eval": None, "eval.at_start": False}
    siglip_jax.train("finetune_vlm", tmp_path, tuning | layout)
    ours, theirs = ([row["loss"] for row in read_jsonl(run / "metrics.jsonl")[:20]] for run in (tmp_path, tuned))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


@pytest.mark.slow
def test_lora_learns_in_the_decoders_kernels_alone_and_loads_merged(tuning, captioner, tmp_path):
    outcome = siglip_jax.train("finetune_vlm", tmp_path, tuning | {"lora.rank": 4, "microbatch_size": 1})
    assert outcome.scores["answer_loss"] < outcome.before["answer_loss"] / 2
    assert siglip_jax.evaluate(tmp_path) == pytest.approx(outcome.scores, rel=1e-4)
    first, last = weights(captioner), weights(tmp_path)
    moved = {name: last[name] - first[name] for name in first if name.startswith("decoder/")}
    ranks = {name: np.linalg.matrix_rank(change, tol=1e-5) for name, change in moved.items()}
    assert ranks == {name: 4 * name.endswith("/kernel") for name in moved}


@pytest.mark.parametrize("joined", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_gradient_is_the_same_in_any_layout_and_with_logits_in_pieces(tuning, trained, llama, joined, monkeypatch):
    """The second model is a new one with a resampler, whose tower trains too."""
    parts = RESAMPLER | {"init_from": str(trained), "caption.language_model": str(llama), "freeze.towers": ()}
    monkeypatch.setattr(base, "MAX_KEPT_BYTES", 0)

    def gradients(devices, **changes):
        config = resolve("finetune_vlm", tuning | (parts if joined else {}) | changes)
        task = make_task(config, data := TrainingSet(config.data))
        hardware = Hardware(lambda fsdp: sharding.make_mesh(fsdp=fsdp, devices=jax.devices()[:devices]), 2**32)
        trainer = Trainer(config, task, Hooks(), 10, hardware)
        state, fixed = trainer.start(task.initial_params(trainer.mesh))
        if joined:
            state.trained["gated"]["0"]["gates"] += 0.5
        rows = jax.device_put(task.examples(data, None, None)(range(16)).arrays, sharding.row_sharding(trainer.mesh))
        values, found = jax.device_get(jax.jit(trainer.values_and_gradients)(state, fixed, rows, 1))
        return values["loss"], found

    plain = gradients(1)
    monkeypatch.setattr(answers, "LOGITS_AT_ONCE", 3)
    spread = gradients(4, **{"mesh.fsdp": 2, "microbatch_size": 2, "compute.remat": "full"})
    assert plain[1].keys() == {"projector", "decoder"} | ({"image", "gated"} if joined else set())
    assert all(any(map(np.any, jax.tree.leaves(part))) for part in plain[1].values())
    assert spread[0] == pytest.approx(plain[0], rel=1e-5)
    assert_close(trees.by_name(spread[1]), trees.by_name(plain[1]))


def test_captions_are_answers_and_a_broken_conversation_gives_way(tuning, pairs, tmp_path):
    photo = str(pairs / "images/test-red-left-0.png")
    rows = [{"image": name, "conversations": said("hue", "red")} for name in (photo, photo, "absent.png")]
    mixture = f"{write_jsonl(tmp_path / 'a.jsonl', rows)}#weight=1::{pairs / 'test.jsonl'}#weight=1"
    config = resolve("finetune_vlm", tuning | {"data.train": mixture, "data.augment.flip": True})
    task = make_task(config, data := TrainingSet(config.data))
    arrays, broken = task.examples(data, None, None)(range(48))
    taught = {task.readers(data)[0].decode(row) for row in arrays["answers"]}
    assert {"red"} < taught <= {"red", *(text for own in open_source(pairs / "test.jsonl") for text in own.captions)}
    assert {problem.rpartition("/")[2] for problem in broken} == {"absent.png: there is no such image file"}


def test_a_question_that_fills_the_context_is_left_out_of_the_scores(captioner, tmp_path):
    rows = [{"conversations": said("x" * length, "red")} for length in (300, 1)]
    model = siglip_jax.load(captioner, mesh=sharding.make_mesh(devices=jax.devices()[:1]))
    assert siglip_jax.evaluate(model, captions=write_jsonl(tmp_path / "a.jsonl", rows))["num_conversations"] == 1
    with pytest.raises(siglip_jax.UserError, match="can read none"):
        siglip_jax.evaluate(model, captions=write_jsonl(tmp_path / "a.jsonl", rows[:1]))


def test_a_plan_counts_the_decoders_gradients(tuning):
    whole, first_stage = (
        siglip_jax.plan("finetune_vlm", "v5e-4", tuning | {"chat.length": 64, "freeze.towers": towers})
        for towers in (("image",), ("image", "text"))
    )
    decoder = sum(array.size for name, array in weights(tuning["init_from"]).items() if name.startswith("decoder/"))
    assert whole["trained_parameters"] - first_stage["trained_parameters"] == decoder
    assert whole["flops_per_pair"] > first_stage["flops_per_pair"]


def test_mistakes_get_one_message(siglip, tuning, pairs, tmp_path):
    train = ["train", "finetune_vlm", "--workdir", tmp_path / "run", *flags(tuning)]
    for arguments, message in (
        ([*train, "--config.chat.length=300"], "context of 256"),
        ([*train, f"--config.data.train={pairs / 'images'}#split=test"], "LLaVA's form"),
        ([*train, "--config.chat.crops=True", "--config.data.augment.flip=True"], "Unset it, or chat.crops"),
        (["generate", tuning["init_from"], "--conversation", pairs / "test.jsonl"], "not valid JSON"),
    ):
        status, out, error = siglip(*arguments)
        assert (status, out) == (2, ""), arguments
        assert message in error
    assert not (tmp_path / "run").exists()
