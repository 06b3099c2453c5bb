"""SigLIP 2 B/16 at 256 px, by the paper's recipe, without its last stage of data curation. Give it data.train."""

from ml_collections import ConfigDict

from siglip_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("siglip_b16")
    config.task = "siglip2"
    config.tokenizer = "google/siglip2-base-patch16-224"  # Gemma's, in lower case.
    config.model.image.resolution = 256
    config.model.text.vocab_size = 256_000
    config.total_examples = 40_000_000_000
    config.optimizer.name = "adamw"
    config.optimizer.warmup = 20_000 * config.batch_size
    return config
