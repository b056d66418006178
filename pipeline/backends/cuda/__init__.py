"""The fast path for CUDA devices. `path` is the way in, and imports Triton only when it is used."""
