"""Tensor parallelism: one stage as several *shards*, each a process with a slice of every layer.

The worker holds shard 0. `executor.py` wraps it, so that the engine sees one stage.
"""
