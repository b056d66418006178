"""Ids that sort by age: a page can start after one that is gone, and an index grows only at its end."""

import secrets
import time


def new_id(prefix: str) -> str:
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(6)}"
