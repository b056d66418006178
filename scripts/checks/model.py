"""`towline doctor`'s checks of the models, and of the room for them. They download no weights."""

import shutil
import tempfile
from dataclasses import replace

from rich.filesize import decimal

from ...worker.options import WorkerOptions, check_cuts, check_layer_count
from ..flags.worker import ModelFlags
from .report import Finding


class ModelChecks:
    def __init__(self, models: list[ModelFlags], options: WorkerOptions) -> None:
        self._models = models
        self._options = options
        self._most = 0  # bytes that this node may have to download
        self._least = 0  # of those, what it surely will

    def model(self) -> Finding:
        whole = replace(self._options, stages=1, layers=None, tensor_parallel=1)
        found = [
            self._open(
                each.model,
                each.revision,
                replace(self._options, max_model_len=each.max_model_len, adapter=each.adapter),
            )
            for each in self._models
        ]
        found += [self._open(each.draft_model, None, whole, is_draft=True) for each in self._models if each.draft_model]
        return (
            Finding("ok", " ".join(found))
            if found
            else Finding("skip", "Not checked, because there is no --model. It will serve what is requested.")
        )

    def disk(self) -> Finding:
        from ...pipeline.checkpoint.range_cache import cache_root, check_disk_space, writing

        if self._models and not self._most:
            return Finding("ok", "There is nothing to download.")
        folder = cache_root()
        check_disk_space(folder, self._least)
        with writing(folder), tempfile.TemporaryFile(dir=folder):
            free = shutil.disk_usage(folder).free
        found = f"{folder} has {decimal(free)} free"
        if self._most > free:
            return Finding(
                "warn",
                f"{found}, which is enough only if this node gets a part of the {decimal(self._most)} of weights. "
                "Make room, set HF_HOME to a folder on another disk, or fix its part with --layers.",
            )
        return Finding("ok", f"{found}, for at most {decimal(self._most)} of weights." if self._most else f"{found}.")

    def _open(self, model: str, revision: str | None, options: WorkerOptions, is_draft: bool = False) -> str:
        import torch

        from ...pipeline.backends.registry import create_platform
        from ...pipeline.checkpoint.checkpoint import Checkpoint
        from ...pipeline.memory_estimate import estimate
        from ...pipeline.model.meta_model import build_meta_model
        from ...pipeline.model.metadata import load_metadata
        from ...pipeline.model.sources import open_weights
        from ...pipeline.spec_decode.draft_model import draft_options
        from ...worker.opening import stage_options

        checkpoint = Checkpoint(model, revision, options.trust_remote_code, options.max_model_len, options.adapter)
        count = load_metadata(checkpoint).num_layers
        check_layer_count(options, model, count)
        on_gpu = options.device != "cpu" and torch.cuda.is_available()  # the device has a check of its own
        platform = create_platform(torch.device("cuda" if on_gpu else "cpu"))
        wanted = stage_options(options, platform)
        wanted = draft_options(checkpoint, wanted) if is_draft else wanted
        (profile,) = estimate(checkpoint, wanted, [0], options.tensor_parallel)  # refuses unusable options
        if not is_draft:
            check_cuts(options, model, profile)
        meta, layers = build_meta_model(checkpoint), options.layers or (0, count)
        keys = open_weights(checkpoint, meta).tensor_names(meta.stage_weights(layers))
        checkpoint.check_access(keys)
        missing_bytes = checkpoint.missing_bytes(keys)
        self._most += missing_bytes
        if options.layers or options.stages == 1:
            self._least += missing_bytes
        weights = "can be downloaded" if missing_bytes else "are on this disk"
        facts = f"{checkpoint.config.model_type}, {count} layers"
        facts += f", with the adapter {options.adapter}" if options.adapter else ""
        return f"{model} ({facts}) can be served, and its weights {weights}."
