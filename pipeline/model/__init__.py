"""A range of a `transformers` model's layers, loaded and run over a paged KV cache."""
