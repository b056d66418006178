"""The engine: model slices, the KV cache, scheduling and sampling. No HTTP."""
