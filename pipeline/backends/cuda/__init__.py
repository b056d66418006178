"""Triton kernels and CUDA graphs. Only `platform.py` and `toolchain.py` can be imported without Triton."""
