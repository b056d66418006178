"""The fast CPU path: kernels that are compiled for this machine as a stage loads."""
