"""Joins a frozen SigLIP to a frozen language model, and trains the projector between them on captions.

siglip train caption --workdir runs/captioner --config.data.train=photos.csv
"""

from ml_collections import ConfigDict

from siglip_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task = "caption"
    config.init_from = "google/siglip-base-patch16-224"
    config.caption.language_model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.batch_size = 16
    config.epochs = 3
    config.optimizer.weight_decay = 0.0
    config.data.holdout = 0.05
    config.eval.at_start = True
    config.checkpoint_every = 500
    config.keep_checkpoints = 1
    return config
