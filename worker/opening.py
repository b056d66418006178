"""From a worker's options to a model's checkpoint, and to what the coordinator is told of it."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from ..comm.messages import Identity, ModelMetadata, ModelStatus, Profile
from ..pipeline.backends.base import Platform, dtype_name
from ..pipeline.checkpoint.checkpoint import Checkpoint
from ..pipeline.checkpoint.fingerprint import fingerprint, identify
from ..pipeline.checkpoint.weight_file import changed_error
from ..pipeline.model.metadata import load_metadata, with_identity
from ..pipeline.model.sources import stored_quantization
from ..pipeline.stage import StageOptions
from .options import WorkerOptions, check_cuts, check_layer_count


@dataclass(frozen=True, eq=False)
class OpenedModel:
    """Plain data, from which any process can open the same files again."""

    options: WorkerOptions  # with its revision and its adapter's pinned
    identity: Identity  # of its files, in the default precision
    metadata: ModelMetadata
    status: ModelStatus


def stage_options(options: WorkerOptions, platform: Platform) -> StageOptions:
    return StageOptions(
        device=platform.device,
        dtype=options.dtype,
        cache_tokens=options.cache_tokens,
        quantize=options.quantize,
        backend=options.backend,
        batch_size=options.batch_size or platform.batch_size,
        chunk_size=options.chunk_size or platform.chunk_size,
        mtp=options.speculation,
    )


def open_checkpoint(options: WorkerOptions, revision: str | None) -> Checkpoint:
    allowed = options.allowed if options.is_requested else None
    return Checkpoint(
        options.model, revision, options.trust_remote_code, options.max_model_len, options.adapter, allowed
    )


def reopen_checkpoint(options: WorkerOptions, identity: Identity, report: Callable[[str], None]) -> Checkpoint:
    checkpoint = open_checkpoint(options, options.revision)
    if identify(checkpoint, report) != identity:
        raise changed_error(f"A file of {checkpoint.name}")
    return checkpoint


def read_model(
    checkpoint: Checkpoint, options: WorkerOptions, platform: Platform, report: Callable[[str], None]
) -> ModelMetadata:
    """Refuses what cannot be served, and only then hashes the weights."""
    metadata = replace(
        load_metadata(checkpoint), tool_parser=options.tool_parser, uses_recommended=options.uses_recommended
    )
    check_layer_count(options, options.model, metadata.num_layers)
    stage_options(options, platform).create_backend(checkpoint)
    identify(checkpoint, report)
    return metadata


def prepare_to_hold(checkpoint: Checkpoint) -> None:
    """For a checkpoint that has been identified, and that stages will be loaded from for a long time."""
    if checkpoint.adapter:  # trainers overwrite and delete what they have saved, and a failover loads again
        checkpoint.adapter.file.keep_copy()
    del checkpoint.tokenizer  # the metadata has all that is needed, and a large one takes 100 MB


def describe_model(
    checkpoint: Checkpoint, options: WorkerOptions, platform: Platform, metadata: ModelMetadata, profile: Profile
) -> tuple[ModelMetadata, ModelStatus]:
    """The metadata with its fingerprint in this worker's precision, and the status while no stage is loaded."""
    check_cuts(options, options.model, profile)
    backend = stage_options(options, platform).create_backend(checkpoint)
    dtype, bits = dtype_name(backend.precision), options.activation_bits
    exact = replace(identify(checkpoint), dtype=dtype, quantize=options.quantize, activation_bits=bits)
    # A dtype that the device would take anyway is the default, whether or not it was asked for. Through its alias,
    # such a worker can also serve beside one that had to ask for that dtype, as a CPU can beside a GPU in float32.
    is_default = backend.precision == platform.default_dtype(checkpoint)
    metadata = with_identity(metadata, replace(exact, dtype=None) if is_default else exact)
    return metadata, ModelStatus(
        metadata.fingerprint,
        profile,
        backend=backend.name,
        dtype=dtype,
        quantization=backend.quantization or stored_quantization(checkpoint),
        slow_paths=list(backend.slow_paths),
        activation_bits=bits,
        alias=fingerprint(exact) if is_default else None,
        context_limit=metadata.context_limit,
        settings=metadata.settings,
    )
