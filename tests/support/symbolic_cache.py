"""A stage's caches with token ids in place of numbers, so that a wrong block or slot shows at once."""

from itertools import chain

from towline.comm.frames import BLOCK_SIZE
from towline.pipeline.model.kv_cache import Batch, in_window
from towline.pipeline.scheduler.cache_manager import Limits


def with_caches(limits, window=0, spare_window_blocks=0, num_states=0):
    """The same limits for a model with windows or recurrent layers, and with very little room for them."""
    fields = vars(limits) | {"window": window, "num_states": num_states}
    fields["num_window_blocks"] = Limits(**fields).max_window_blocks + spare_window_blocks
    fields["max_num_sequences"] = min(limits.max_num_sequences, Limits(**fields).max_running or 99)
    return Limits(**fields)


def assert_nothing_is_held(cache):
    for pool in filter(None, (cache.blocks, cache.windows, cache.states)):
        assert pool.num_free == pool.num_blocks
    assert not cache.wanted
    assert cache.states is None or (cache.states.num_owed, cache.states.rolling) == (0, set())


class SymbolicCache:
    def __init__(self, limits):
        self._limits = limits
        self._full = [[None] * BLOCK_SIZE for _ in range(limits.num_blocks)]
        self._windows = [[None] * BLOCK_SIZE for _ in range(limits.num_window_blocks)]
        self._states = {}

    def run(self, spans, tokens):
        """Each row's prefix as full attention finds it, after checking that windows and states agree with that."""
        tokens = iter(tokens)
        for span in spans:
            for position in range(span.start, span.end):
                self._full[span.block_table[position // BLOCK_SIZE]][position % BLOCK_SIZE] = next(tokens)
        texts = [tuple(chain.from_iterable(self._full[block] for block in span.block_table)) for span in spans]
        prefixes = [
            text[: at + 1] for span, text in zip(spans, texts, strict=True) for at in range(span.start, span.end)
        ]
        if self._limits.window:
            self._check_windows([in_window(span) for span in spans if span.window_table], texts)
        if self._limits.num_states:
            self._check_states(spans, prefixes)
        return prefixes

    def _check_windows(self, spans, texts):
        for span, text in zip(spans, texts, strict=True):
            for at in range(span.start, span.end):
                self._windows[span.block_table[at // BLOCK_SIZE]][at % BLOCK_SIZE] = text[: at + 1]
        for span, text in zip(spans, texts, strict=True):
            for at in range(max(0, span.start - self._limits.window + 1), span.end):
                assert self._windows[span.block_table[at // BLOCK_SIZE]][at % BLOCK_SIZE] == text[: at + 1]

    def _check_states(self, spans, prefixes):
        """A stage may reorder segments, so a slot is written once in a step, and never after another has read it."""
        assert all(span.checkpoints[-1].position == span.end for span in spans)
        touched = set()
        for row, length, source, target in Batch(spans, None).segments:
            assert length > 0 and target < self._limits.num_states and target not in touched
            assert (() if source is None else self._states[source]) == prefixes[row][:-1]
            self._states[target] = prefixes[row + length - 1]
            touched |= {source, target}
