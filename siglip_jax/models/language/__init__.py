"""Vision-language models: an image tower, a projector, and a decoder."""
