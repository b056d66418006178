"""Quantised weights: one packed layout, a reader onto it for each format, and rounding for `--quantize`."""
