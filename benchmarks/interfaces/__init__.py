"""Times every command that uses a model, and its Python function, beside `transformers`."""
