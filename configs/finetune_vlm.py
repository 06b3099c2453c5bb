"""Tunes a vision-language model's projector and decoder on conversations in LLaVA's JSON form, or on captions.

siglip train finetune_vlm --workdir runs/tuned --config.data.train=conversations.json
"""

from ml_collections import ConfigDict

from siglip_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task = "chat"
    config.init_from = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config.freeze.towers = ("image",)
    config.batch_size = 16
    config.epochs = 1
    config.optimizer.learning_rate = 2e-5
    config.optimizer.weight_decay = 0.0
    config.data.holdout = 0.05
    config.eval.at_start = True
    config.checkpoint_every = 500
    config.keep_checkpoints = 1
    return config
