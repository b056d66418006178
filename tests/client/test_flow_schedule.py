"""The schedule alone, with work that ends in a random order."""

import itertools
from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from towline.client import Flow, Step
from towline.client.flows.schedule import Outcome, RowState, Schedule
from towline.client.records import Failure

CONFLICTS = {"a": ["b", "c"], "b": ["a", "c"], "c": ["a", "b", "d"], "d": ["c"], "alone": []}


def simulate(flow, count, window, random, failing=0.0):
    """Returns the work in the order in which it started. The reader is as slow as chance makes it."""
    schedule, unread, running, started = Schedule(flow, CONFLICTS), deque(), [], []

    def take():
        taken = schedule.take()
        running.extend(taken)
        started.extend(taken)
        nodes = [work[0].node for work in running]
        models = {node.step.model for node in nodes} - {None}
        assert not any(models.intersection(CONFLICTS[model]) for model in models)
        assert all(nodes.count(node) <= node.step.width for node in nodes)

    def end_one():
        assert running, "the flow is stuck"
        work = running.pop(random.randrange(len(running)))
        schedule.finish(work, [Outcome(error=Failure("no")) if random.random() < failing else Outcome() for _ in work])
        take()

    def read():
        schedule.awaited = row = unread.popleft()
        take()
        while not row.done or (running and random.random() < 0.6):
            end_one()

    for number in range(count):
        unread.append(RowState(flow, number, {"x": 0, "xs": range(number % 4)}))
        schedule.advance(unread[-1])
        take()
        while unread and (len(unread) >= window or unread[0].done):
            read()
    while unread:
        read()
    assert not running
    return started


@st.composite
def flows(draw):
    steps = {}
    for name in "pqrstu"[: draw(st.integers(1, 6))]:
        needs = draw(st.sets(st.sampled_from(["x", *steps]), max_size=2))
        step = Step(lambda item: 0, each={"item": "xs"}) if draw(st.booleans()) else Step(lambda: 0)
        step.parameters |= dict.fromkeys(sorted(needs), True)
        step.model, step.width = draw(st.sampled_from([None, None, *CONFLICTS])), draw(st.integers(1, 4))
        step.batch = None if step.model else draw(st.sampled_from([None, 3, 50]))
        steps[name] = step
    return Flow(inputs=["x", "xs"], steps=steps)


@settings(max_examples=80)
@given(flows(), st.integers(1, 9), st.randoms(use_true_random=True), st.sampled_from([0, 0.1]))
def test_any_flow_ends_with_each_call_made_once_and_never_two_conflicting_models_at_work(flow, window, random, failing):
    calls = [(c.number, c.node.name, c.item) for work in simulate(flow, 12, window, random, failing) for c in work]
    assert len(calls) == len(set(calls))
    if not failing:
        assert len(calls) == sum(18 if node.step.each else 12 for node in flow.nodes.values())


@settings(max_examples=10)
@given(st.randoms(use_true_random=True))
def test_models_that_share_nodes_take_one_turn_for_each_window_of_rows(random):
    steps = {
        "clean": Step(lambda x: x, batch=5),
        "write": Step("{clean}", model="a", width=3),
        "trim": lambda write: write,
        "first": Step("{trim}", model="b"),
        "second": Step("{trim}", model="c"),
        "pick": lambda first, second: 0,
    }
    started = simulate(Flow(inputs="x", steps=steps), 48, 16, random)
    models = filter(None, (work[0].node.step.model for work in started))
    assert [len(list(turn)) for _, turn in itertools.groupby(models)] == [16] * 9
