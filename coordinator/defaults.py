"""Defaults of the coordinator's options. The command imports them at start-up, so this file stays light."""

from typing import Literal

MadeSecret = Literal["operator-key", "join-token", "tls-key"]

MAX_QUEUE = 1_000_000  # waiting jobs, those of batches aside
KEEP_DAYS = 30.0
SWAP_WAIT_SECONDS = 30.0
INVITE_SECONDS = 86400.0  # for which an invite admits new workers
MAX_INVITE_SECONDS = 3653 * 86400
