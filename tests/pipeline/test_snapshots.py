"""What the prefix cache saves for models with recurrent state or windows, counted in rows."""

import pytest

from tests.pipeline.test_scheduler import Ring, computed, lease
from towline.comm.cache_size import CacheCost, CacheShape
from towline.comm.frames import RingLimits
from towline.pipeline.scheduler.block_pool import hash_block
from towline.pipeline.scheduler.cache_manager import Limits

HYBRID, WINDOWED = CacheShape(tokens_per_state=2048), CacheShape(window=40)
PREFIX = list(range(170))


def ring_of(shape):
    return Ring(Limits.of(RingLimits(256, 8, 64), shape, num_stages=2))


def rows_for(ring, *leases):
    ring.steps.clear()
    for each in leases:
        ring.scheduler.add(each)
    ring.drain()
    return computed(ring)


def test_a_few_shot_prefix_is_read_once_though_there_are_far_fewer_slots_than_questions():
    ring = ring_of(HYBRID)
    prompts = [PREFIX + [1000 + number] * 30 for number in range(40)]
    assert ring.limits.num_states == 6
    assert rows_for(ring, lease("a", *prompts, max_tokens=20)) == 160 + 40 * (40 + 19)


def test_jobs_that_arrive_together_share_the_reading_of_their_prefix():
    leases = [lease(str(number), PREFIX + [1000 + number] * 30, max_tokens=1) for number in range(3)]
    assert rows_for(ring_of(CacheShape(tokens_per_state=256)), *leases) == 160 + 3 * 40


def test_a_prefix_that_comes_again_later_gets_a_snapshot_where_the_prompts_fork():
    ring = ring_of(HYBRID)
    rows = [rows_for(ring, lease("a", PREFIX + [1000 + number] * 60, max_tokens=1)) for number in range(4)]
    assert rows == [230, 230, 70, 70]


def test_a_prefix_that_is_read_again_stays_cached_though_two_copies_would_not_fit():
    ring = Ring(Limits.of(RingLimits(18, 8, 64), HYBRID, num_stages=2))
    rows = [rows_for(ring, lease("a", PREFIX + [1000 + number] * 60, max_tokens=1)) for number in range(4)]
    assert rows == [230, 230, 70, 70]


def test_a_short_job_gets_a_slot_at_once_when_long_ones_hold_them_all():
    ring = ring_of(HYBRID)
    for number in range(8):
        ring.scheduler.add(lease(str(number), [number], max_tokens=300, interactive=True))
    for step in range(40):
        if step == 30:
            assert len(ring.scheduler.running) == ring.limits.max_running
            ring.scheduler.add(lease("short", [9], max_tokens=1, interactive=True))
        ring.start_step()
        ring.finish_step()
    assert ring.ended == [("short", 0)]


def test_a_long_prompt_holds_only_its_window_and_leaves_an_idle_chats_in_the_cache():
    ring = Ring(limits := Limits(400, 8, 64, 2, window=40, num_window_blocks=20))
    rows_for(ring, lease("chat", PREFIX, max_tokens=1))
    assert rows_for(ring, lease("long", range(1000, 1600), max_tokens=1)) == 600
    assert max(len(span.window_table) for step in ring.steps for span in step.spans) <= limits.max_window_blocks
    assert rows_for(ring, lease("chat", PREFIX + [7] * 30, max_tokens=1)) == 40


def test_a_prompt_whose_window_was_evicted_looks_up_each_block_once(monkeypatch):
    ring = ring_of(CacheShape(window=160))
    rows_for(ring, lease("a", PREFIX, max_tokens=1))
    windows, lookups = ring.scheduler.cache.windows, []
    windows.evict(hash_block(b"", PREFIX[:16]))
    is_cached = windows.is_cached
    monkeypatch.setattr(windows, "is_cached", lambda *args: lookups.append(args) or is_cached(*args))
    ring.scheduler.add(lease("b", PREFIX, max_tokens=1))
    assert len(lookups) == len(PREFIX) // 16


@pytest.mark.parametrize("shape", [CacheShape(), HYBRID, WINDOWED, CacheShape(5000, 100)], ids=str)
def test_the_capacity_is_the_largest_whose_caches_fit(shape):
    cost = CacheCost(per_token=100, per_window_token=500, per_state=10_000)
    for memory in (10**5, 10**7, 10**9):
        tokens = shape.tokens_within(memory, cost)
        assert cost.total(shape.size(tokens)) <= memory < cost.total(shape.size(tokens + 1))
