"""How long placement takes on invented clusters: `python -m benchmarks.placement`."""

import argparse
import statistics
import time
from dataclasses import replace

from tests.support.nodes import make_node, scattered_cluster
from towline.coordinator.placement import Layout, Links, Node, find_layout

GOAL_SECONDS = 1.0


def run(what: str, nodes: list[Node], links: Links, stages: int | None, frugal: bool = True) -> float:
    """Prints and returns the median of three runs."""
    runs = []
    for _ in range(3):
        start = time.perf_counter()
        found = find_layout(nodes, links, stages, frugal)
        runs.append(time.perf_counter() - start)
    result = f"{len(found.members)} stages, cost {found.cost:.2f} s" if isinstance(found, Layout) else found.reason
    print(f"{what}: {1000 * statistics.median(runs):.1f} ms ({result})", flush=True)
    return statistics.median(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=500, help="in the large cluster")
    count = parser.parse_args().nodes
    for size in (2, 3, 4, 8):
        run(f"{size} equal nodes", [make_node(f"n{number}") for number in range(size)], {}, size)
    nodes, links = scattered_cluster(count)
    times = [
        run(f"{count} mixed nodes, frugal", nodes, links, None),
        run(f"{count} mixed nodes, quickest", nodes, links, None, frugal=False),
        run(f"{count} mixed nodes, 8 stages", nodes, links, 8),
        run(f"{count} mixed nodes, 1 stage", nodes, links, 1),
        run(f"{count} equal nodes, quickest", [replace(nodes[0], id=node.id) for node in nodes], {}, None, False),
    ]
    if isinstance(before := find_layout(nodes, links, 8), Layout):
        held = dict(zip(before.members, before.layers, strict=True))
        left = [replace(node, held=held.get(node.id)) for node in nodes if node.id != before.members[3]]
        times.append(run(f"{count} mixed nodes, 8 stages after a loss", left, links, 8))
    verdict = "met" if max(times) < GOAL_SECONDS else "MISSED"
    print(f"slowest with {count} nodes: {max(times):.2f} s (goal: under {GOAL_SECONDS:g} s, {verdict})")


if __name__ == "__main__":
    main()
