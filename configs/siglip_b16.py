"""SigLIP B/16 from scratch, by the paper's recipe: 73.4% on ImageNet there, on its own data. Give it data.train."""

from ml_collections import ConfigDict

from siglip_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.size = "B"
    config.batch_size = 32_768
    config.total_examples = 9_000_000_000
    config.loss.initial_bias = -10.0
    config.loss.mask_duplicates = False
    config.optimizer.name = "adafactor"
    config.optimizer.warmup = 200_000_000
    config.data.tokenizer_examples = 500_000
    config.data.lanes = 512
    config.data.shuffle_buffer = 262_144
    config.log_every = 50
    config.eval.every = 5_000
    return config
