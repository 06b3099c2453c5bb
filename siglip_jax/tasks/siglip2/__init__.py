"""SigLIP 2's recipe: the sigmoid loss, a decoder's losses, self-distillation and masked prediction."""
