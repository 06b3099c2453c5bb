"""The caption task: trains the projector between a frozen image tower and a frozen language model."""
