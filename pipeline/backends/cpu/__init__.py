"""Native CPU kernels, written in the language of `jit/` and compiled for this processor as a stage loads."""
