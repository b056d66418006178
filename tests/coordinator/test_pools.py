import asyncio
import threading

from towline.coordinator.service.pools import MEDIUM_BYTES, SMALL_BYTES, Pools


def test_smaller_work_never_waits_behind_larger():
    async def main():
        pools, release, stuck = Pools(), threading.Event(), []

        async def request(size, work):
            async with pools.acquire(size):
                return await pools.run(size, work)

        try:
            for larger, smaller in ((MEDIUM_BYTES + 1, MEDIUM_BYTES), (SMALL_BYTES + 1, SMALL_BYTES)):
                stuck += [asyncio.create_task(request(larger, release.wait)) for _ in range(50)]
                assert await asyncio.create_task(request(smaller, lambda: "done")) == "done"
                assert not any(task.done() for task in stuck)
        finally:
            release.set()
        assert all(await asyncio.gather(*stuck))

    asyncio.run(main())
