"""Models in which a text attends to an image: BLIP, ViLT and VisualBERT."""
