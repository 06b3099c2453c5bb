"""The full batch-size ablation on the emoji pairs, with a learning rate chosen for each cell. It needs no download."""

from ml_collections import ConfigDict

from siglip_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.train = "tfds:twemoji:train"
    config.data.eval = "tfds:twemoji:test"
    config.data.holdout = 0.1
    config.model.size = "mini"
    # The paper's recipe, with AdamW, which its Table 7 finds as good as Adafactor. Nothing is augmented.
    config.optimizer.name = "adamw"
    config.optimizer.beta1, config.optimizer.beta2 = 0.9, 0.95
    config.optimizer.weight_decay = 0.1
    config.optimizer.clip_norm = 1.0
    config.optimizer.schedule = "cosine"
    config.optimizer.warmup = 0.1
    config.optimizer.learning_rate = 1e-3
    config.loss.initial_scale, config.loss.initial_bias = 10.0, -10.0
    config.compute.dtype = "float32"  # The same experiment on any hardware.
    config.log_every = 128
    config.checkpoint_every = 100_000
    config.keep_checkpoints = 1
    config.sweep.axes = {
        "batch_size": (8, 32, 128, 512, 2048),
        "loss": {"name": ("sigmoid", "infonce"), "initial_bias": (-10.0, "prior")},
        "total_examples": (8_192, 32_768, 131_072),
        "optimizer": {"learning_rate": (2.56e-4, 6.4e-4, 1.6e-3, 4e-3, 1e-2, 2.5e-2)},
        "seed": (0, 1, 2, 3, 4),
    }
    config.sweep.validation = "holdout"
    config.sweep.tuning_seeds = 1
    config.sweep.extend_rates = 2
    config.sweep.drop_after = 0.5
    config.sweep.paper_table = "siglip"
    return config
