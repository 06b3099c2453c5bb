import math
import threading

import jax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import siglip_jax
from siglip_jax.training import events
from siglip_jax.training.loop import Loop


def test_tensorboard_reads_the_events_and_forgets_those_that_a_resume_repeats(tmp_path):
    long = "é" * 100
    first = events.start(1) + events.scalars(1, {"a": 1.5, long: math.nan}) + events.scalars(70_000, {"a": 2})
    (tmp_path / "events.out.tfevents.1").write_bytes(first)
    (tmp_path / "events.out.tfevents.2").write_bytes(events.start(300) + events.scalars(2**40, {"a": -1e300}))
    read = EventAccumulator(str(tmp_path)).Reload()
    assert [(event.step, event.value) for event in read.Scalars("a")] == [(1, 1.5), (2**40, -math.inf)]
    assert math.isnan(read.Scalars(long)[0].value)


@pytest.fixture
def compiled():
    """The name of each program that is compiled, and whether the main thread waited for it."""
    found = []

    def listen(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            found.append((fun_name, threading.current_thread() is threading.main_thread()))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield found
    jax.monitoring.unregister_event_duration_listener(listen)


def test_the_step_is_compiled_once_in_the_background_and_the_towers_meanwhile(tiny, tmp_path, compiled, monkeypatch):
    monkeypatch.setattr("siglip_jax.tasks.figures.draw_queries", lambda *_: None)
    options = {"xla_cpu_enable_fast_math": False}  # A GPU's step has some, and JAX caches such programs apart.
    monkeypatch.setattr("siglip_jax.training.step.compiler_options", lambda *_: options)
    dispatch = Loop._dispatch
    monkeypatch.setattr(Loop, "_dispatch", lambda *given: compiled.append(("step", True)) or dispatch(*given))
    # No other test has this model, so nothing of it has been compiled.
    model = {"model.image.depth": 1, "model.image.pooling": "mean", "model.text.depth": 1, "model.embed_dim": 32}
    siglip_jax.train("emoji", tmp_path, tiny | model | {"model.text.mlp_width": 24, "total_examples": 48})
    before = compiled[: compiled.index(("step", True))]
    for programs in (before, compiled):
        towers_and_step = sorted(own for own in programs if own[0] in ("jit(_step)", "jit(_run_tower)"))
        assert towers_and_step == [("jit(_run_tower)", True), ("jit(_run_tower)", True), ("jit(_step)", False)]
