"""SigLIP B/16 for the least compute. docs/recipes.md says what each part rests on. Give it data.train.

With a teacher, add --config.distill.embeddings=FILE.
"""

from ml_collections import ConfigDict

from siglip_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("siglip_b16")
    config.batch_size = 16_384
    config.total_examples = 3_000_000_000
    config.stages = ({"until": 0.9, "resolution": 112, "text_length": 16},)
    config.loss.initial_bias = "prior"
    config.loss.mask_duplicates = True
    config.optimizer.name = "muon"
    config.optimizer.warmup = 0.02
    config.optimizer.schedule = "wsd"
    config.optimizer.cooldown = 0.2
    return config
