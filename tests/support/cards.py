"""Invented models and workers, for tests that need no weights."""

from towline.comm.messages import ModelCard, WorkerInfo


def make_card(**changes):
    """A model of 256 tokens, each the byte of its own number."""
    fields = {
        "fingerprint": "f",
        "layer_count": 12,
        "head_cost": 0.0,
        "vocab_size": 256,
        "context_limit": 128,
        "eos_ids": [0],
        "tokenizer_json": '{"model": {"type": "BPE", "vocab": {}, "merges": []}}',
        "token_bytes": [bytes([byte]) for byte in range(256)],
        "special_ids": [0],
        "special_tokens": {},
        "chat_template": None,
    }
    return ModelCard(**(fields | changes))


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
        "public_key": "key",
        "device": "cpu",
        "gpu_id": None,
        "free_memory": 2**30,
        "channel": "auto",
    }
    return WorkerInfo(**(fields | changes))
