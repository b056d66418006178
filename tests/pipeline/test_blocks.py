from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from towline.pipeline.scheduler.block_pool import BlockPool, prefix_key

operations = st.lists(
    st.tuples(st.sampled_from(["take", "publish", "share", "release"]), st.integers(0, 5)), max_size=80
)


@given(st.integers(1, 6), operations)
def test_a_block_is_never_handed_out_while_in_use_and_never_lost(count, operations):
    pool = BlockPool(count)
    held = []
    contents = {}
    for operation, number in operations:
        key = bytes([number])
        if operation == "take" and pool.available:
            block = pool.take()
            assert block not in held
            contents.pop(block, None)
            held.append(block)
        elif operation == "publish" and held and held[-1] not in contents:
            contents[held[-1]] = key
            pool.publish(held[-1], key, scored=len(held) % 3)
        elif operation == "share" and pool.holds(key):
            block = pool.share(key)
            assert contents[block] == key
            held.append(block)
        elif operation == "release" and held:
            pool.release([held.pop(number % len(held))])
        assert pool.available == count - len(Counter(held))
    pool.release(held)
    assert sorted(pool.take() for _ in range(pool.available)) == list(range(count))


def test_the_end_of_an_idle_prefix_is_evicted_before_its_start():
    pool = BlockPool(2)
    start, end = pool.take(), pool.take()
    pool.publish(start, b"start")
    pool.publish(end, b"end")
    pool.release([start, end])
    assert pool.take() == end
    assert (pool.share(b"start"), pool.holds(b"end")) == (start, False)


def test_equal_blocks_after_different_prefixes_have_different_keys():
    assert prefix_key(prefix_key(b"", [1]), [3]) != prefix_key(prefix_key(b"", [2]), [3])
