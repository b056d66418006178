"""ggml's block types in our layout, against `gguf`'s decoder."""

import gguf
import numpy as np
import pytest
import torch

from tests.support.gguf import random_blocks
from towline.pipeline.quantization import ggml, tensor
from towline.pipeline.quantization.tensor import QuantizedTensor


@pytest.mark.parametrize("shape", [(1, 256), (37, 768), (3, 5, 512)], ids=["one row", "matrix", "experts"])
@pytest.mark.parametrize("kind", ggml.BLOCK_TYPES)
def test_random_blocks_decode_to_the_same_bits_as_in_gguf(kind, shape, monkeypatch):
    monkeypatch.setattr(tensor, "_SLICE", 4096)
    blocks = random_blocks(kind, shape)
    if kind == "MXFP4":  # an exponent of 255 is NaN by the standard, and a number in ggml
        blocks[..., ::17] = np.minimum(blocks[..., ::17], 254)
    weight = QuantizedTensor.empty(ggml.BLOCK_TYPES[kind].scheme, shape)
    ggml.repack(torch.from_numpy(blocks), weight)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]))
    torch.testing.assert_close(weight.dequantize(), expected, rtol=0, atol=0, equal_nan=True)
    assert blocks.nbytes <= weight.nbytes <= 1.04 * blocks.nbytes
