"""The full batch-size ablation for a small text tower on precomputed embeddings. Give it data.train and data.eval."""

from ml_collections import ConfigDict

from siglip_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("batch_size_emoji_tuned")
    config.data.train = config.data.eval = None
    config.init_towers = "image"
    config.freeze.towers = ("image",)
    config.data.assumed_embedding_dim = 768
    config.sweep.axes.total_examples = (16_384, 65_536, 262_144)
    config.sweep.paper_table = "siglit"
    return config
