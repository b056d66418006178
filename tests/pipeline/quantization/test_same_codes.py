import pytest
import torch

from tests.pipeline.quantization.rounded import BITS, bell_curve, digest, rounded


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("threads", [1, 3])
def test_every_machine_gets_the_same_codes(device, threads):
    """If these change on purpose, workers of two versions hold different weights under one identity."""
    weights, before = [bell_curve(300, inputs) for inputs in (512, 160)], torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        found = [[digest(rounded(weight, bits, torch.device(device))) for bits in BITS] for weight in weights]
    finally:
        torch.set_num_threads(before)
    assert found == [
        ["07f899289d63", "e70e6770de7f", "141453ea814c", "1e582f1a373b"],
        ["04d641105409", "86a4417cea41", "6da98a00fe37", "da57e9bd6b46"],
    ]
