"""A model's files: where they come from, how they are cached, and what identifies them."""
