"""The batch-size ablation for a small text tower on precomputed embeddings. Give it data.train and data.eval.

A tenth of the training images is held out, to choose on if you add --config.sweep.axes.optimizer.learning_rate=A,B.
"""

from ml_collections import ConfigDict

from siglip_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.size = "mini"
    config.init_towers = "image"
    config.freeze.towers = ("image",)
    config.data.assumed_embedding_dim = 768
    config.data.holdout = 0.1
    config.optimizer.learning_rate = 2e-3
    config.loss.initial_bias = -10.0
    config.checkpoint_every = 10_000
    config.keep_checkpoints = 1
    config.sweep.axes = {
        "batch_size": (8, 32, 128, 512),
        "loss": {"name": ("sigmoid", "infonce")},
        "total_examples": (12_288, 49_152),
        "seed": (0, 1, 2, 3, 4),
    }
    config.sweep.validation = "holdout"
    config.sweep.paper_table = "siglit"
    return config
