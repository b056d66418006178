"""What a stage downloads into an empty cache, against its own tensors, and how long it then takes to load again.

Run `python -m benchmarks.downloads`. It exits with 1 if the limit is missed.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

MOST_RATIO = 1.1


@dataclass(frozen=True)
class Figures:
    layers: tuple[int, int]
    num_layers: int
    received_bytes: int  # the bodies of all answers, small files included
    tensor_bytes: int
    model_bytes: int
    requests: int
    ratio: float
    reload_seconds: float

    def __str__(self):
        return (
            f"layers [{self.layers[0]}, {self.layers[1]}) of {self.num_layers}: received "
            f"{self.received_bytes / 1e6:.1f} MB in {self.requests} requests, for {self.tensor_bytes / 1e6:.1f} MB of "
            f"tensors: {self.ratio:.3f} times (at most {MOST_RATIO}), and {self.received_bytes / self.model_bytes:.1%} "
            f"of the model. Loading them again from the disk takes {self.reload_seconds:.2f} s."
        )


def measure(model, layers):
    # Imported only now, because they read HF_HOME when they are.
    import huggingface_hub
    import torch

    from towline.pipeline.checkpoint.checkpoint import Checkpoint
    from towline.pipeline.model.metadata import read_metadata
    from towline.pipeline.stage import StageOptions, load_stage

    responses, names = [], set()
    huggingface_hub.get_session().event_hooks["response"].append(responses.append)
    checkpoint = Checkpoint(model)
    count = read_metadata(checkpoint).num_layers
    layers = layers or (round(count / 3), round(2 * count / 3))
    read = checkpoint.read_tensor
    checkpoint.read_tensor = lambda name: names.add(name) or read(name)
    options = StageOptions(torch.device("cpu"))
    load_stage(checkpoint, layers, options, lambda *_: None)
    start = time.perf_counter()
    load_stage(checkpoint, layers, options, lambda *_: None)
    seconds = time.perf_counter() - start
    received, requests = sum(response.num_bytes_downloaded for response in responses), len(responses)
    own, whole = (sum(checkpoint.stored(name).nbytes for name in each) for each in (names, checkpoint.tensor_files))
    return Figures(layers, count, received, own, whole, requests, received / own, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--layers", type=lambda text: tuple(map(int, text.split(":"))), help="FIRST:END; by default the middle third"
    )
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        caches = {"HF_HUB_CACHE": str(Path(home, "hub")), "HF_ASSETS_CACHE": str(Path(home, "assets"))}
        # Xet has a client of its own, whose bytes would not be counted.
        os.environ.update(caches, HF_HOME=home, HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1")
        figures = measure(arguments.model, arguments.layers)
    print(json.dumps(asdict(figures)) if arguments.json else figures)
    sys.exit(figures.ratio > MOST_RATIO)


if __name__ == "__main__":
    main()
