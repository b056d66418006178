"""A stand-in for a GPU, behind torch's own CUDA calls, so that the real CUDA platform and backend run without one."""
