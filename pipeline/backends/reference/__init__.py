"""Plain PyTorch on any device: the fallback, and what the other backends are verified against."""
