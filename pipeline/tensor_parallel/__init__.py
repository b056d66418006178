"""Tensor parallelism: one stage as several *shards*, each a process with a slice of every layer.

`plan` cuts the layers, and `seam` sums their parts through a `group`. The worker holds shard 0, and leads a `crew` of
*helpers* that hold the rest.
"""
