"""Invented models and workers, for tests that need no weights."""

from towline.comm.cache_size import CacheCost
from towline.comm.messages import ModelMetadata, Profile, WorkerInfo


def make_metadata(**changes):
    """A model of 256 tokens, each the byte of its own number."""
    fields = {
        "fingerprint": "f",
        "num_layers": 12,
        "vocab_size": 256,
        "context_limit": 128,
        "eos_ids": [0],
        "tokenizer_json": '{"model": {"type": "BPE", "vocab": {}, "merges": []}}',
        "token_bytes": [bytes([byte]) for byte in range(256)],
        "special_ids": [0],
        "special_tokens": {},
        "chat_template": None,
    }
    return ModelMetadata(**(fields | changes))


def make_profile(**changes):
    """Twelve layers of 100 MB, on a worker that can hold them all."""
    fields = {
        "memory": 10**10,
        "layer_bytes": [10**8] * 12,
        "embedding_bytes": 0,
        "head_bytes": 0,
        "tied_bytes": 0,
        "score_bytes": 0,
        "min_cache_tokens": 128,
        "layer_seconds": 0.01,
        "head_seconds": 0.0,
        "step_bytes": 1000,
    }
    fields |= changes
    return Profile(**{"layer_caches": [CacheCost(1000)] * len(fields["layer_bytes"])} | fields)


def make_worker(id, **changes):
    fields = {
        "id": id,
        "incarnation": "first",
        "pid": 1,
        "model": "m",
        "stages": 2,
        "address": "127.0.0.1",
        "coordinator_address": "127.0.0.1",
        "port": 7000,
        "store_port": 7001,
        "public_key": f"key of {id}",
        "device": "cpu",
        "gpu_id": None,
        "free_memory": 2**30,
        "channel": "auto",
        "id_lock": f"lock of {id}",
    }
    return WorkerInfo(**(fields | changes))
