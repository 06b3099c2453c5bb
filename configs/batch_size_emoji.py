"""A short batch-size ablation on the emoji pairs: both losses, four batch sizes and three seeds, with no download."""

from ml_collections import ConfigDict

from siglip_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.train = "tfds:twemoji:train"
    config.data.eval = "tfds:twemoji:test"
    config.model.size = "mini"
    config.optimizer.learning_rate = 3e-3
    config.loss.initial_bias = -10.0
    config.total_examples = 40_960
    config.keep_checkpoints = 1
    config.sweep.axes = {"batch_size": (16, 64, 256, 1024), "loss": {"name": ("sigmoid", "infonce")}, "seed": (0, 1, 2)}
    config.sweep.paper_table = "siglip"
    return config
