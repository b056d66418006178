import subprocess
import sys

# In a process of its own, because it changes the whole interpreter's settings.
PROGRAM = """
import asyncio, gc, weakref
from towline.coordinator.background import collect_garbage

class Cycle:
    def __init__(self):
        self.itself = self

async def collections(count):
    goal = gc.get_stats()[1]["collections"] + count
    while gc.get_stats()[1]["collections"] < goal:
        await asyncio.sleep(0)

async def main():
    gc.disable()
    task = asyncio.create_task(collect_garbage(0))
    await collections(1)
    young, held = weakref.ref(Cycle()), Cycle()
    old = weakref.ref(held)
    await collections(1)
    del held
    await collections(50)
    print(young() is None, old() is None)
    ballast = [object() for _ in range(1_000_000)]
    await collections(50)
    print(old() is None)

asyncio.run(main())
"""


def test_young_garbage_goes_at_once_and_old_garbage_when_the_heap_has_grown():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=60, check=True)
    assert done.stdout.splitlines() == ["True False", "True"]
