import torch

from tests.pipeline.cuda.launches import Launch
from tests.support.schemes import SCHEMES
from towline.pipeline.backends.cuda.matmul import grouped_matmul, lookup, matmul
from towline.pipeline.quantization.tensor import QuantizedTensor


def empty_weight(name, shape, dtype):
    return torch.empty(shape, dtype=dtype) if name == "plain" else QuantizedTensor.empty(SCHEMES[name], shape)


def multiply(dtype, name, *row_counts):
    """Llama-3-8B's down projection."""
    for num_rows in row_counts:
        matmul(torch.empty(num_rows, 14336, dtype=dtype), empty_weight(name, (4096, 14336), dtype), None)


def multiply_by_expert(dtype, name, *row_counts):
    """gpt-oss-20b's width, which is no multiple of a tile's, with few enough experts that 64 rows share tiles."""
    for num_rows in row_counts:
        rows, experts = torch.empty(num_rows, 4, 2880, dtype=dtype), torch.zeros(num_rows, 4, dtype=torch.int64)
        grouped_matmul(rows, empty_weight(name, (8, 2880, 2880), dtype), experts)


def look_up(dtype, name):
    lookup(torch.zeros(3, dtype=torch.int64), empty_weight(name, (128, 4096), None), dtype)


def multiply_narrow(dtype):
    """A bfloat16 checkpoint below sm_80."""
    for num_rows in (1, 16):
        matmul(torch.empty(num_rows, 14336), torch.empty(4096, 14336, dtype=torch.bfloat16), None)


def in_float32(dtype, function, *arguments):
    function(torch.float32, *arguments)


# The sample has the smallest and largest tiles, with the schemes that need most registers and shared memory.
LAUNCHES = [
    Launch(multiply, "Q4_K", 1, 2048, sample=[75]),
    Launch(multiply_narrow, sample=[75]),
    Launch(multiply, "FP8_by_block", 1, sample=[80]),
    Launch(multiply, "Q6_K", 2048, sample=[80]),
    Launch(multiply, "Q5_K", 64, sample=[86]),
    Launch(multiply, "IQ4_XS", 1, sample=[89]),
    Launch(multiply, "NVFP4", 2048, sample=[89]),
    Launch(multiply, "Q4_K", 1, 2, 16, 17, 64, 65, 2048, sample=[90], num_kernels=4),
    Launch(multiply_by_expert, "plain", 1, sample=[80]),
    Launch(multiply_by_expert, "plain", 2048, sample=[86]),
    Launch(multiply_by_expert, "AWQ", 64, sample=[89]),
    Launch(multiply_by_expert, "MXFP4", 2, 7, sample=[90], num_kernels=3),
    Launch(in_float32, multiply, "int8", 2, sample=[90]),
    Launch(look_up, "Q6_K", sample=[90]),
    *(Launch(multiply, name, 1, 64, 2048) for name in SCHEMES),
    *(Launch(multiply_by_expert, name, 1, 64, 2048) for name in ("plain", *SCHEMES)),
    *(Launch(in_float32, multiply, name, 1, 16) for name in SCHEMES),
    Launch(in_float32, multiply_by_expert, "plain", 1, 64),
    *(Launch(look_up, name) for name in SCHEMES),
]
