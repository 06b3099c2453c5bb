"""Contrastive losses that never hold the B x B matrix."""

from siglip_jax.losses.distillation import distillation_loss
from siglip_jax.losses.infonce import infonce_loss
from siglip_jax.losses.sigmoid import sigmoid_loss

__all__ = ["distillation_loss", "infonce_loss", "sigmoid_loss"]
