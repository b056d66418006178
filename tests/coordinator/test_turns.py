"""The policy for shared nodes, on one invented pipeline with an invented clock."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from towline.coordinator.cluster.sharing import MIN_WAIT_SECONDS, WORK_PER_SWAP, Snapshot, Turns

TICK, WAIT, SECONDS = 0.25, 10, 300


@dataclass
class Client:
    """Sends one request at a time, to each of its models in turn."""

    models: str
    work: float = 0.5  # seconds for an answer
    pause: float = 0.0  # before the next request
    reading: float = 0.0  # seconds before the first token, which a swap throws away
    answers: int = 0
    asks_at: float = 0.0
    done: float = 0.0

    @property
    def model(self):
        return self.models[self.answers % len(self.models)]


@dataclass
class Outcome:
    swaps: int = 0
    working: Counter = field(default_factory=Counter)  # seconds, by model
    longest_wait: float = 0.0  # of a model with a request, until its swap began


def run(clients, swap_seconds, first_load=0.0):
    turns, outcome, waiting = Turns(WAIT), Outcome(), {}
    model, ready_at, read, delivered = clients[0].model, first_load, Counter(), False
    for now in itertools.takewhile(lambda now: now < SECONDS, itertools.count(0, TICK)):
        asking = [client for client in clients if client.asks_at <= now]
        running = [client for client in asking if client.model == model and now >= ready_at]
        queued = [client.model for client in asking if client.model != model or now < ready_at]
        waiting = {name: waiting.get(name, now) for name in queued if name != model}
        outcome.longest_wait = max([outcome.longest_wait, *(now - since for since in waiting.values())])
        turns.observe(now, {outcome.swaps: Snapshot(model, now >= ready_at, bool(running), delivered)}, queued)
        if claim := next((claim for claim in turns.claims(now) if claim.any_of), None):
            model, ready_at, read, delivered = claim.model, now + swap_seconds, Counter(), False
            outcome.swaps += 1
            continue
        outcome.working[model] += TICK * bool(running)
        for client in running:
            read[id(client)] += TICK
            if read[id(client)] > client.reading:
                client.done, delivered = client.done + TICK, True
            if client.done >= client.work:
                client.answers, client.asks_at, client.done = client.answers + 1, now + TICK + client.pause, 0.0
    return outcome


def test_a_model_that_nobody_else_wants_stays():
    assert run([Client("a", pause=40)], swap_seconds=1).swaps == 0


def test_an_idle_model_gives_way_at_once_however_long_it_took_to_load():
    outcome = run([Client("a", pause=math.inf), Client("b", asks_at=102)], swap_seconds=1, first_load=100)
    assert (outcome.swaps, outcome.longest_wait) == (1, 0)


@pytest.mark.parametrize("pause", [0, 0.5])
def test_clients_that_each_send_one_request_at_a_time_get_whole_turns(pause):
    clients = [Client("a", pause=pause), Client("b", pause=pause)]
    outcome = run(clients, swap_seconds=0.5)
    assert outcome.swaps <= SECONDS / WAIT
    assert outcome.longest_wait <= WAIT + 1
    assert clients[0].answers == pytest.approx(clients[1].answers, rel=0.1)


def test_a_trickle_gets_whole_turns_where_swapping_costs_more_than_its_pauses():
    outcome = run([Client("a", pause=2), Client("b", pause=2)], swap_seconds=3)
    assert outcome.swaps <= 4 + SECONDS / (3 * WORK_PER_SWAP)  # it takes two swaps of each to learn their cost


def test_one_client_that_goes_from_model_to_model_never_sits_out_the_longest_wait():
    assert run([Client("ab")], swap_seconds=0.5).longest_wait <= MIN_WAIT_SECONDS


def test_a_prompt_that_takes_longer_than_a_turn_to_read_is_answered():
    slow = Client("a", reading=3 * WAIT)
    run([slow, Client("b", work=math.inf)], swap_seconds=0.5)
    assert slow.answers > 0


@pytest.mark.parametrize("models", ["ab", "abc", "abcd"])
def test_busy_models_get_equal_time_and_each_waits_about_as_long_as_promised(models):
    outcome = run([Client(model, work=math.inf) for model in models], swap_seconds=0.25)
    assert min(outcome.working.values()) > 0.8 * SECONDS / len(models)
    assert outcome.longest_wait <= 2 * WAIT


def test_busy_models_spend_most_of_the_time_working_even_if_a_swap_is_slow():
    outcome = run([Client(model, work=math.inf) for model in "ab"], swap_seconds=WAIT)
    assert outcome.working.total() >= 0.7 * SECONDS


seconds = st.integers(0, 40).map(lambda ticks: ticks * TICK)
clients = st.builds(Client, st.text("abc", min_size=1, max_size=2), seconds | st.just(math.inf), seconds)


@settings(max_examples=40)
@given(st.lists(clients, min_size=2, max_size=4), seconds.filter(bool))
def test_no_load_starves_a_model_or_spends_more_than_half_the_time_swapping(clients, swap_seconds):
    outcome = run(clients, swap_seconds)
    learning = 3  # each model's first turn, before the cost of its swap is known
    assert (outcome.swaps - learning - 1) * (swap_seconds + max(swap_seconds, MIN_WAIT_SECONDS)) <= SECONDS * 1.05
    turn = swap_seconds + max(WAIT, WORK_PER_SWAP * swap_seconds) + 1
    assert outcome.longest_wait <= WAIT + 2 * turn
