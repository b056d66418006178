"""What the coordinator needs to know of a model."""

from collections.abc import Iterator
from typing import Any

from loguru import logger
from msgspec.structs import replace
from transformers import PreTrainedConfig

from ...comm.messages import Identity, ModelMetadata
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.context import trained_context
from ..checkpoint.fingerprint import fingerprint, identify
from ..checkpoint.recommended import read_recommended
from ..checkpoint.tokenizer import cleans_up_spaces, plain_tokenizer, token_bytes
from .meta_model import build_meta_model
from .sources import open_weights
from .text_model import text_parts


def read_metadata(checkpoint: Checkpoint) -> ModelMetadata:
    """The metadata of the model in the default precision."""
    return with_identity(load_metadata(checkpoint), identify(checkpoint))


def with_identity(metadata: ModelMetadata, identity: Identity) -> ModelMetadata:
    return replace(metadata, fingerprint=fingerprint(identity), identity=identity)


def load_metadata(checkpoint: Checkpoint) -> ModelMetadata:
    """With no fingerprint yet, which would take hashing. It refuses a model before any weights are read."""
    model = build_meta_model(checkpoint)
    if checkpoint.max_model_len is None and model.context_limit < trained_context(checkpoint.config):
        logger.warning(
            "{} is limited to {} tokens: past that, its rotary scaling changes with the longest sequence in a batch",
            checkpoint.name,
            model.context_limit,
        )
    tokenizer = plain_tokenizer(checkpoint)
    vocab_size = model.trace.vocab_size
    added = tokenizer.get_added_tokens_decoder()
    special = {*checkpoint.tokenizer.all_special_ids, *(id_ for id_, token in added.items() if token.special)}
    template = checkpoint.tokenizer.chat_template
    templates = template if isinstance(template, dict) else {"default": template}
    if checkpoint.adapter:
        open_weights(checkpoint, model)  # refuses one that does not fit
    return ModelMetadata(
        fingerprint="",
        num_layers=len(model.layers),
        vocab_size=vocab_size,
        context_limit=model.context_limit,
        eos_ids=_among(_eos_ids(checkpoint), vocab_size),
        tokenizer_json=tokenizer.to_str(),
        token_bytes=token_bytes(checkpoint, tokenizer, vocab_size),
        special_ids=_among(special, vocab_size),
        special_tokens={
            name: token for name, token in checkpoint.tokenizer.special_tokens_map.items() if isinstance(token, str)
        },
        chat_template=templates.get("default"),
        revision=checkpoint.commit,
        clean_up_spaces=cleans_up_spaces(checkpoint, tokenizer),
        tool_template=templates.get("tool_use"),
        recommended=read_recommended(checkpoint),
    )


def _eos_ids(checkpoint: Checkpoint) -> set[int]:
    if checkpoint.gguf:
        return set(checkpoint.gguf.end_ids)
    # The files, not the config object, whose class fills in ids from some other model's vocabulary.
    config = checkpoint.read_json("config.json")
    sources = (checkpoint.read_json("generation_config.json"), *_down_to_text(config, checkpoint.config))
    stated = [checkpoint.tokenizer.eos_token_id, *(source.get("eos_token_id") for source in sources)]
    return {id_ for entry in stated for id_ in (entry if isinstance(entry, list) else [entry]) if isinstance(id_, int)}


def _down_to_text(stored: dict[str, Any], config: PreTrainedConfig) -> Iterator[dict[str, Any]]:
    """A wrapper's settings, and those of each config inside it as far as the text model's."""
    yield stored
    for name, part in text_parts(config).items():
        if isinstance(inner := stored.get(name), dict):
            yield from _down_to_text(inner, part)


def _among(ids: set[int], vocab_size: int) -> list[int]:
    return sorted(id_ for id_ in ids if 0 <= id_ < vocab_size)
