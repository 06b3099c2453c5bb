"""The `emoji` model with BLIP's three losses, so that it can also rerank and caption."""

from ml_collections import ConfigDict

from siglip_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("emoji")
    config.task = "blip"
    # Half of that run's, since a step costs about four times as much.
    config.total_examples = 51_200
    return config
