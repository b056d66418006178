"""The fast CPU path: kernels that are compiled for this machine as a stage loads.

`decoder` lists the calls that make a layer, and each names its file. `jit` is the language that they are written in.
"""
