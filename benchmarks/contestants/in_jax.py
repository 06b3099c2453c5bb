"""This project, and the dense losses in JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import siglip_jax
from benchmarks.contestants import inputs
from benchmarks.measuring import lap
from siglip_jax import sharding
from siglip_jax.config.loading import resolve
from siglip_jax.losses import infonce_loss, sigmoid_loss

Work = Callable[[], Any]


def _dense_infonce(x: jax.Array, y: jax.Array) -> jax.Array:
    logits = 10 * x @ y.T
    return -(jnp.diag(jax.nn.log_softmax(logits, 0)).mean() + jnp.diag(jax.nn.log_softmax(logits, 1)).mean()) / 2


DENSE = {
    "sigmoid": lambda x, y: jax.nn.softplus((1 - 2 * jnp.eye(len(x))) * (10 * x @ y.T - 10)).sum() / len(x),
    "infonce": _dense_infonce,
}
TILED = {
    "sigmoid": lambda x, y, precision: sigmoid_loss(x, y, 10.0, -10.0, precision=precision),
    "infonce": lambda x, y, precision: infonce_loss(x, y, 10.0, precision=precision),
}


def device_peak_mib() -> float:
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 2**20


def loss(name: str, batch: int, dense: bool = False, precision: str = "highest") -> Work:
    x, y = map(jnp.asarray, inputs.embeddings(batch))
    function = DENSE[name] if dense else functools.partial(TILED[name], precision=precision)
    gradient = jax.jit(jax.value_and_grad(function, (0, 1)))

    def work() -> Any:
        value, gradients = gradient(x, y)
        return [value, *(jnp.linalg.norm(part[:64]) for part in gradients)]

    return lambda: jax.block_until_ready(work())


def three_products(batch: int) -> Work:
    """The least that the sigmoid loss and its gradient can cost."""
    x, y = map(jnp.asarray, inputs.embeddings(batch))
    products = jax.jit(lambda x, y: ((logits := x @ y.T) @ y, logits.T @ x))
    return lambda: jax.block_until_ready(products(x, y))[:0]


def step(
    config: str,
    batch: int,
    microbatch: int | None = None,
    weights: str | None = None,
    remat: str = "auto",
    steps: int = 1,
) -> Work:
    from siglip_jax.experiments.planning import trainer_without_data
    from siglip_jax.tasks.run import local_hardware

    changes = {"batch_size": batch, "microbatch_size": microbatch, "total_examples": 10**9, "init_from": weights}
    settings = resolve(
        config, changes | {"optimizer.name": "adamw", "loss.mask_duplicates": False, "compute.remat": remat}
    )
    trainer = trainer_without_data(settings, local_hardware())
    architecture = trainer.objective.description.architecture
    state, fixed = trainer.start(trainer.objective.initial_params(trainer.mesh))
    pixels, ids = inputs.training_batch(
        batch, architecture.image.resolution, architecture.text.length, architecture.text.vocab_size
    )
    rows = jax.device_put(
        {"image": pixels, "text": ids, "key": np.zeros((batch, 2), np.uint32)}, sharding.row_sharding(trainer.mesh)
    )

    rest = np.zeros((trainer.mesh.size, 3), np.int32), np.float32(1e-5), np.int32(1)

    def work() -> Any:
        nonlocal state
        results = []
        for _ in range(steps):
            state, metrics = trainer.step(state, fixed, rows, *rest)
            results.append([metrics["loss"], metrics["grad_norm"]])
        return jax.block_until_ready(results)[0]

    return work


def embed(model: str, tower: str, count: int) -> Work:
    loaded = siglip_jax.load(model, towers=[tower])
    encode, items = (
        (loaded.encode_images, inputs.photos(count))
        if tower == "image"
        else (loaded.encode_texts, inputs.captions(count))
    )
    return lambda: encode(items)[0, :32]


def generate(model: str, tokens: int, crops: bool = False) -> Work:
    from siglip_jax.inference.vlm import Sampling

    loaded, (photo,) = siglip_jax.load(model), inputs.photos(1)

    def work() -> Any:
        read = jax.block_until_ready(loaded.read(loaded.prepare(photo, inputs.QUESTION, crops=crops)))
        lap()
        return loaded.answer(read, Sampling(max_new_tokens=tokens))[0].ids

    return work


def loader(shards: str, batch: int, batches: int) -> Work:
    from siglip_jax.config.schema import DataConfig
    from siglip_jax.data import loader
    from siglip_jax.data.examples import ExampleMaker
    from siglip_jax.data.images import Preprocessing
    from siglip_jax.data.tokenizer import Tokenizer
    from siglip_jax.data.training_set import TrainingSet

    # With a buffer smaller than the data, shards are streamed and every picture is decoded each time, as in a real run.
    data = TrainingSet(DataConfig(train=shards, shuffle_buffer=512, lanes=4))
    tokenizer = Tokenizer.train(inputs.captions(1000), vocab_size=1000, length=64)
    maker = ExampleMaker(data, 0, Preprocessing(resolution=224, filter="bicubic"), tokenizer)

    def work() -> Any:
        with loader.batches(maker, batch_size=batch, steps=range(batches)) as stream:
            shapes = [rows.arrays["image"].shape for rows in stream]
        return [len(shapes), np.prod(shapes[0])]

    return work
