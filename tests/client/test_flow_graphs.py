"""Flows of plain functions, which need no coordinator."""

import itertools
import threading
import weakref

import pytest

from tests.support.cluster import wait_for
from towline.client import Client, Flow, Step

run = Client().run


def test_steps_fan_out_and_join_in_any_order_of_writing():
    steps = {
        "report": "{text}: {total}",
        "total": lambda weighted: sum(weighted),
        "weighted": Step(lambda word, size, text: size * text.count(word), each={"word": "words", "size": "sizes"}),
        "sizes": Step(lambda word: len(word), each={"word": "words"}, width=3),
        "words": lambda text, separator=None: text.split(separator),
    }
    first, empty = run(Flow(inputs="text", steps=steps), [{"id": 7, "text": "ox cart ox", "total": "stale"}, ""])
    assert first == {
        "id": 7,
        "text": "ox cart ox",
        "words": ["ox", "cart", "ox"],
        "sizes": [2, 4, 2],
        "weighted": [4, 4, 4],
        "total": 12,
        "report": "ox cart ox: 12",
    }
    assert (first.error, set(first.seconds)) == (None, set(steps))
    assert (empty["sizes"], empty["report"]) == ([], ": 0")


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ({"a": "{b}", "b": "{a} {x}", "c": "{a}"}, "cycle.*'a' needs 'b', which needs 'a'"),
        ({"a": "{b}", "b": "{c}", "c": "{a}"}, "'a' needs 'b', which needs 'c', which needs 'a'"),
        ({"a": lambda a: a}, "cycle.*'a' needs 'a'"),
        ({"answers": "{x}", "b": lambda answer: 0}, "'b' needs 'answer', which is neither .* Did you mean 'answers'"),
        ({"a": Step("{item}", each={"item": "nothing"})}, "'a' needs 'nothing'"),
        ({"x": "text"}, "both an input and a step"),
        ({}, "at least one step"),
    ],
)
def test_a_flow_that_cannot_run_is_refused_when_it_is_made(steps, words):
    with pytest.raises(ValueError, match=words):
        Flow(inputs=["x"], steps=steps)


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        ("{x}", {"model": "m", "temprature": 0}, "Did you mean 'temperature'"),
        ("{x}", {"max_tokens": 3}, "Name it with `model=`"),
        ("{x}", {"model": "m", "batch": 4}, "`batch` is for functions"),
        ("{x}", {"width": 0}, "at least 1"),
        ("{x}", {"each": "xs"}, "gives a name to the items"),
        ("{xs}", {"each": {"x": "xs"}}, "does not use that name"),
        ('Reply with {"a": 1}', {}, "Write a plain brace twice"),
        (len, {}, "Wrap it in a lambda"),
    ],
)
def test_a_step_that_makes_no_sense_says_why(make, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Step(make, **options)


def test_a_failed_row_keeps_what_it_could_get_and_harms_no_other():
    steps = {"inverse": Step(lambda x: [1 / each for each in x], batch=4), "text": "{inverse}", "apart": "{x}"}
    rows = list(run(Flow(inputs=["x"], steps=steps), [1, 0, {"y": 3}, 4, 5]))
    assert [row.get("text") for row in rows] == ["1.0", None, None, "0.25", "0.2"]
    assert rows[1] == {"x": 0, "apart": "0"}
    assert rows[2].error.message == "The row lacks the input 'x'."
    with pytest.raises(KeyError, match="Step 'inverse' failed: ZeroDivisionError"):
        rows[1]["text"]


@pytest.mark.parametrize(
    ("step", "row", "words"),
    [
        (Step("{item}", each={"item": "x"}), {"x": "text"}, "needs a list, but 'x' is of type str"),
        (Step("{a}{b}", each={"a": "x", "b": "y"}), {"x": [1], "y": [1, 2]}, "'x' has 1 and 'y' has 2"),
        (Step("Q: {x}"), {"x": float("nan")}, "'x' is empty"),
        (Step(lambda x: [], batch=2), {"x": 1}, "returns a list as long as"),
    ],
)
def test_a_value_that_does_not_suit_its_step_fails_the_row(step, row, words):
    (failed,) = run(Flow(inputs=row, steps={"step": step}), [row])
    assert words in failed.error.message


def test_rows_are_batched_anew_for_each_step():
    sizes = {"small": [], "large": []}

    def noting(name, items):
        sizes[name].append(len(items))
        return items

    steps = {
        "small": Step(lambda x: noting("small", x), batch=2),
        "three": lambda small: [small] * 3,
        "large": Step(lambda item: noting("large", item), each={"item": "three"}, batch=8),
    }
    assert [row["large"] for row in run(Flow(inputs="x", steps=steps), range(6))] == [[x] * 3 for x in range(6)]
    assert sizes == {"small": [2, 2, 2], "large": [8, 8, 2]}


def test_rows_pass_a_slow_one_but_do_not_pile_up_behind_it():
    drawn, passed = [], []

    def slow_at_first(x):
        if x == 0:
            wait_for(lambda: len(passed) == 7, "the others to pass")
        return len(drawn)

    flow = Flow(inputs="x", steps={"a": Step(slow_at_first, width=2), "b": lambda x, a: passed.append(x)})
    rows = list(itertools.islice(run(flow, (drawn.append(x) or x for x in itertools.count()), window=8), 20))
    assert [row["x"] for row in rows] == list(range(20))
    assert (rows[0]["a"], passed[:8]) == (8, [1, 2, 3, 4, 5, 6, 7, 0])
    assert len(drawn) <= 20 + 8


def test_an_endless_run_keeps_no_old_rows_and_a_closed_one_no_threads():
    class Value:
        pass

    alive, threads = weakref.WeakSet(), set(threading.enumerate())
    rows = run(Flow(inputs="x", steps={"a": lambda x: Value()}), itertools.count(), window=4)
    for row in itertools.islice(rows, 300):
        alive.add(row["a"])
    assert len(alive) < 10
    rows.close()
    wait_for(lambda: set(threading.enumerate()) <= threads, "its threads to end")


def test_a_function_that_exits_ends_the_run():
    def leave(x):
        raise SystemExit(x)

    with pytest.raises(SystemExit):
        list(run(Flow(inputs="x", steps={"a": leave}), [3]))
