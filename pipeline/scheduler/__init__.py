"""Rank 0's scheduler: continuous batching, chunked prefill, block tables and the prefix cache. It has no torch."""
