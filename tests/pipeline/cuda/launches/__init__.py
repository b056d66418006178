"""What `build_kernels.py` compiles. Each file here is one family of kernels, and lists its `LAUNCHES`."""

CAPABILITIES = (75, 80, 86, 89, 90)


class Launch:
    """A function that calls launchers on empty host tensors of a real model's shapes, and its arguments.

    Before those it is given the 16-bit type that the GPU computes in.
    The suite compiles it for the capabilities in `sample`, and `--all` for every one.
    `num_kernels` is how many different kernels it may call for, which shows that no size of step needs its own.
    `stack` is the bytes that a thread may spill.
    """

    def __init__(self, function, *arguments, sample=(), num_kernels=None, stack=64):
        self.function, self.arguments = function, arguments
        self.sample, self.num_kernels, self.stack = sample, num_kernels, stack

    def __str__(self):
        return " ".join(getattr(each, "__name__", str(each)) for each in (self.function, *self.arguments))
