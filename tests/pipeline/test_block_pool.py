from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from towline.pipeline.scheduler.block_pool import BlockPool, hash_block

operations = st.lists(
    st.tuples(st.sampled_from(["allocate", "cache", "reuse", "release"]), st.integers(0, 5)), max_size=80
)


@given(st.integers(1, 6), operations)
def test_a_block_is_never_handed_out_while_in_use_and_never_lost(num_blocks, operations):
    pool = BlockPool(num_blocks)
    held = []
    contents = {}
    for operation, number in operations:
        block_hash = bytes([number])
        if operation == "allocate" and pool.num_free:
            block = pool.allocate()
            assert block not in held
            contents.pop(block, None)
            held.append(block)
        elif operation == "cache" and held and held[-1] not in contents:
            contents[held[-1]] = block_hash
            pool.cache(held[-1], block_hash, score_depth=len(held) % 3)
        elif operation == "reuse" and pool.is_cached(block_hash):
            block = pool.reuse(block_hash)
            assert contents[block] == block_hash
            held.append(block)
        elif operation == "release" and held:
            pool.release([held.pop(number % len(held))])
        assert pool.num_free == num_blocks - len(Counter(held))
    pool.release(held)
    assert sorted(pool.allocate() for _ in range(pool.num_free)) == list(range(num_blocks))


def test_the_end_of_an_unreferenced_prefix_is_evicted_before_its_start():
    pool = BlockPool(2)
    start, end = pool.allocate(), pool.allocate()
    pool.cache(start, b"start")
    pool.cache(end, b"end")
    pool.release([start, end])
    assert pool.allocate() == end
    assert (pool.reuse(b"start"), pool.is_cached(b"end")) == (start, False)


def test_equal_blocks_after_different_prefixes_have_different_hashes():
    assert hash_block(hash_block(b"", [1]), [3]) != hash_block(hash_block(b"", [2]), [3])
