"""Adapts a released model to a table of images and captions, and reports the scores before and after.

siglip train finetune --workdir runs/shop --config.data.train=products.csv
"""

from ml_collections import ConfigDict

from siglip_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.init_from = "google/siglip-base-patch16-224"
    config.batch_size = 64
    config.epochs = 3
    config.loss.initial_bias = -10.0  # Only for a model that has none, as CLIP.
    config.lora.rank = 8
    config.optimizer.learning_rate = None  # It follows lora.rank: an adapter's rate would ruin the weights themselves.
    config.optimizer.weight_decay = 0.0
    config.data.holdout = 0.1
    config.eval.at_start = True
    config.log_every = 1
    config.checkpoint_every = 200
    config.keep_checkpoints = 2
    return config
