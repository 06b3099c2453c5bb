"""SigLIP from scratch on 3,544 emoji and their names, scored on 400 others."""

from ml_collections import ConfigDict

from siglip_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.train = "tfds:twemoji:train"
    config.data.eval = "tfds:twemoji:test"
    config.model.size = "mini"
    config.batch_size = 128
    config.total_examples = 102_400
    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 0.01
    config.optimizer.schedule = "wsd"
    config.optimizer.cooldown = 0.5
    config.loss.bias_lr_multiplier = 30.0
    config.loss.scale_lr_multiplier = 10.0
    config.checkpoint_every = 200
    config.eval.every = 200
    return config
