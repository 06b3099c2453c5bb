"""All of SigLIP 2's recipe on the emoji pairs. A quarter of the examples are scenes of two emoji, which have boxes."""

from ml_collections import ConfigDict

from siglip_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("emoji")
    config.task = "siglip2"
    config.data.train = "tfds:twemoji:train#weight=3::tfds:twemoji_scenes:train#weight=1"
    config.total_examples = 51_200
    config.siglip2.box_bins = 16
    config.siglip2.local_views = 4
    config.siglip2.prototypes = 256
    config.siglip2.head_width = 128
    config.siglip2.head_dim = 32
    return config
