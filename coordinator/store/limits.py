"""How much the store holds, unless flags say otherwise."""

MAX_QUEUE = 1_000_000  # waiting jobs, those of batches aside
KEEP_DAYS = 30.0
