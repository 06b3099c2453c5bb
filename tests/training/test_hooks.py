import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import siglip_jax
from siglip_jax import BatchTerm, Ema, ExampleTerm, State, UserError, read_checkpoint, trees
from siglip_jax.capacity import costs
from siglip_jax.losses import sigmoid_loss
from tests.samples import TINY, flags, read_jsonl
from tests.training.test_step import BATCH, assert_close, make_trainer, values_and_gradients


def gap(images, texts):
    return jnp.square(images.mean(axis=0) - texts.mean(axis=0)).sum()


def noisy_tokens(out, batch, context):
    noise = jax.vmap(lambda key: jax.random.normal(key, out["text_tokens"].shape[-1:]))(batch["key"])
    each = jnp.square(out["image_tokens"].mean(axis=1) - out["text_tokens"][:, 0] - noise).mean(axis=1)
    return each * context.step / out["scale"], {"noise": noise[:, 0]}


GAP, TOKENS = BatchTerm("gap", gap, weight=3), ExampleTerm("tokens", noisy_tokens, weight=0.5)


def by_hand(terms):
    module = siglip_jax.build("emoji", TINY)

    def loss(params):
        images, texts, out = module.apply({"params": params}, BATCH["image"] / 127.5 - 1, BATCH["text"])
        keys = {name: BATCH[name] for name in ("image_keys", "text_keys")}
        values = {"sigmoid": sigmoid_loss(images, texts, out["scale"], out["bias"], **keys)}
        if GAP in terms:
            values["gap"] = gap(images, texts)
        if TOKENS in terms:
            each, metrics = noisy_tokens(out, BATCH, siglip_jax.Context(module, params, module.compute, step=3))
            values |= {"tokens": each.mean(), "tokens/noise": metrics["noise"].mean()}
        total = values["sigmoid"] + 3 * values.get("gap", 0) + 0.5 * values.get("tokens", 0)
        return total, values | {"loss": total}

    gradients, values = jax.jit(jax.grad(loss, has_aux=True))(module.draw_params(0))
    return jax.tree.map(float, values), trees.by_name(gradients)


@pytest.mark.parametrize(
    ("terms", "devices", "changes"),
    [
        ([GAP, TOKENS], 1, {}),
        ([GAP], 3, {"microbatch_size": 2}),
        ([TOKENS], 2, {"microbatch_size": 4, "freeze.text_layers": 2, "compute.remat": "dots"}),
        ([GAP, TOKENS], 4, {"microbatch_size": 3, "mesh.fsdp": 2}),
    ],
)
def test_terms_have_their_value_and_gradient_on_every_path(monkeypatch, terms, devices, changes):
    monkeypatch.setattr(costs, "FLOPS_PER_BYTE_SENT", 0)  # The sigmoid loss alone would now take its shortcut.
    (values, gradients), expected = values_and_gradients(make_trainer(devices, terms=terms, **changes)), by_hand(terms)
    assert ("text/tokens" in gradients) != ("freeze.text_layers" in changes)
    assert values == pytest.approx(expected[0], rel=1e-4)
    assert_close(gradients, expected[1])


@pytest.mark.slow
def test_dropout_does_not_depend_on_the_layout(monkeypatch):
    monkeypatch.setattr(costs, "FLOPS_PER_BYTE_SENT", 0)
    rates = {"model.image.dropout": 0.2, "model.text.drop_path": 0.5}
    whole, cut = (values_and_gradients(make_trainer(n, microbatch_size=24 // n**2, **rates)) for n in (1, 2))
    assert cut[0] == pytest.approx(whole[0], rel=1e-5)
    assert abs(whole[0]["loss"] - by_hand([])[0]["loss"]) > 1e-3
    assert_close(cut[1], whole[1])


def like_the_teacher(out, batch, context):
    taught, _, _ = context.helpers["teacher"](out["pixels"])
    return 1 - (taught * out["image_embeddings"]).sum(axis=1), {"taught": taught}


CONFIG = f"""
import optax, siglip_jax
from {__name__} import GAP, TOKENS, ExampleTerm, State, jnp, like_the_teacher

def get_config():
    config = siglip_jax.load_config("emoji")
    config.terms = [GAP, TOKENS, ExampleTerm("teacher", like_the_teacher)]
    centre = State("centre", lambda _: jnp.zeros(32), lambda old, context: old + context.values["teacher/taught"])
    config.states = [siglip_jax.Ema(0.5), centre]
    config.optimizer.transform = optax.trace(0.9)
    return config
"""


@pytest.mark.slow
def test_hooks_from_a_config_file_train_and_resume(siglip, tiny, trained, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(CONFIG)
    (tmp_path / "more.py").write_text(
        f"import json\ndef keep(row): print(json.dumps(row), file=open('{tmp_path}/rows', 'a'))"
    )
    run, teacher = tmp_path / "run", siglip_jax.load(trained).save(tmp_path / "teacher")
    monkeypatch.chdir(tmp_path)
    changes = {"helpers.teacher": teacher, "callbacks": "more.py:keep", "checkpoint_every": 1, "keep_checkpoints": 4}
    assert siglip("train", "mine.py", "--workdir", run, *flags(tiny | changes))[0] == 0
    rows = read_jsonl(run / "metrics.jsonl")
    assert read_jsonl(tmp_path / "rows") == rows
    for row in rows:
        assert row["loss"] == pytest.approx(
            row["sigmoid"] + 3 * row["gap"] + row["tokens"] / 2 + row["teacher"], rel=1e-5
        )
    assert len({row["tokens/noise"] for row in rows}) == 4
    state, average = read_checkpoint(run, "state"), read_checkpoint(f"{run}@1", "state")["ema"]
    for step in (2, 3, 4):
        average = jax.tree.map(lambda old, new: (old + new) / 2, average, read_checkpoint(f"{run}@{step}"))
    assert_close(trees.by_name(state["ema"]), trees.by_name(average))
    assert np.linalg.norm(state["centre"]) > 0.1
    assert read_checkpoint(run).keys() == {"image", "text", "log_scale", "bias"}

    final = read_checkpoint(run), state
    for folder in (teacher, run / "checkpoints/3", run / "checkpoints/4"):
        shutil.rmtree(folder)
    monkeypatch.chdir("/")
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
        status, _, message = siglip("resume", run)
        assert (status, "--trust-code" in message, len(read_jsonl(tmp_path / "rows"))) == (2, True, 4)
    assert siglip("resume", run)[0] == 0
    jax.tree.map(np.testing.assert_array_equal, (read_checkpoint(run), read_checkpoint(run, "state")), final)
    (tmp_path / "mine.py").write_text(CONFIG.replace("0.9", "0.5").replace("Ema(0.5)", "Ema(0.6)"))
    status, _, message = siglip("resume", run)
    assert (status, "optimizer's response" in message, "states:" in message) == (2, True, True)


def test_an_optimizer_gives_the_direction_and_a_failing_callback_loses_nothing(siglip, tiny, tmp_path):
    def stop_at_two(row):
        if row["step"] == 2:
            raise KeyError("enough")

    ones = optax.stateless(lambda updates, _: jax.tree.map(jnp.sign, updates))
    changes = tiny | {"optimizer.weight_decay": 0, "total_examples": 24 * 8, "data.eval": None}
    with pytest.raises(KeyError, match="enough"):
        siglip_jax.train("emoji", tmp_path, changes, optimizer=ones, callbacks=[stop_at_two])
    rows = read_jsonl(tmp_path / "metrics.jsonl")
    assert abs(rows[1]["bias"] - rows[0]["bias"]) == pytest.approx(rows[0]["learning_rate"], rel=1e-3)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [str(len(rows))] != ["8"]
    status, _, message = siglip("resume", tmp_path)
    assert (status, "optimizer=..." in message) == (2, True)
    with pytest.raises(UserError, match="holds a different run"):
        siglip_jax.train("emoji", tmp_path, changes)
    assert siglip_jax.resume(tmp_path, optimizer=ones).steps == read_jsonl(tmp_path / "metrics.jsonl")[-1]["step"] == 8


def test_resume_needs_only_the_folder_and_the_refusal_names_it(siglip, trained, tiny, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/160")
    assert f"siglip resume {run}" in siglip("train", "emoji", "--workdir", run, *flags(tiny))[2]
    assert siglip("resume", run, "--config.seed=1")[0] == siglip("resume", tmp_path)[0] == 2
    status, output, _ = siglip("resume", run, "--config.log_every=7", "--json")
    assert (status, json.loads(output)["steps"]) == (0, 160)
    jax.tree.map(np.testing.assert_array_equal, read_checkpoint(run), read_checkpoint(trained))


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"terms": [BatchTerm("a", lambda images, texts: images[:, 0])]}, "must give a scalar"),
        ({"terms": [ExampleTerm("a", lambda out, batch: out["image_tokens"].mean())]}, "a value for each row"),
        ({"terms": [BatchTerm("a", lambda images, texts: None)]}, "must return an array"),
        ({"terms": [BatchTerm("a", gap, reads=("image", "text"))]}, "outputs are: scale"),
        ({"terms": [BatchTerm("loss", gap)]}, "loss is taken"),
        ({"terms": [GAP, GAP]}, "gap is taken"),
        ({"terms": [gap]}, "takes BatchTerms"),
        ({"terms": ["none.py:gap"]}, "there is no file"),
        ({"terms": ["gap"]}, "FILE.py:NAME"),
        ({"states": [Ema(0.9, pattern="none")]}, "holds no array"),
        ({"states": [State("a", lambda _: jnp.zeros(2), lambda *_: jnp.zeros(()))]}, "must keep the structure"),
        ({"optimizer": optax.adam(1e-3)}, "would climb the loss"),
        ({"optimizer": optax.trace}, "must be an Optax transformation"),
        ({"task": dict}, "subclass of siglip_jax.Task"),
    ],
)
def test_a_mistake_in_a_hook_is_named_before_anything_is_written(tiny, tmp_path, hooks, message):
    with pytest.raises(UserError, match=message):
        siglip_jax.train("emoji", tmp_path / "run", tiny, **hooks)
    assert not (tmp_path / "run").exists()
