"""Models that share nodes, as the coordinator decides for them."""

from unittest import mock

import pytest

from tests.support.cards import make_profile
from tests.support.world import World
from towline.comm.messages import Stock
from towline.coordinator.forming import Forming
from towline.coordinator.store.database import open_database

WAIT = 5


class Nodes(World):
    """Models are letters."""

    def add(self, stages=2, **lists):
        for id, (first, *others) in lists.items():
            self.join(id, model=first, other_models=others, stages=stages)
        self.live(1)

    def live(self, seconds):
        """Every job that is leased gets a token a second."""
        for _ in range(seconds):
            self.wait(1, alive=list(self.reports))
            self.obey(*self.reports, *self.reports)
            for epoch in self.core.members.pipelines:
                for job in list(self.core.ledger.leased(epoch).values()):
                    count = len(job.outputs[0].tokens)
                    self.post(epoch, job.id, count, b"x", ends=count + 1 == job.plan.max_tokens)

    def shrink(self, id, model):
        """From now on it has memory for only half of that model."""
        self.say(id, stocks=self.reports[id].stocks | {model: Stock("f", make_profile(memory=7 * 10**8))})

    def kill(self, id):
        self.core.leave(self.reports.pop(id))

    def serving(self):
        pipelines = self.core.members.pipelines.values()
        return sorted((each.model, "".join(sorted(worker.id for worker in each.workers))) for each in pipelines)

    def swaps(self, model):
        return self.core.ledger.metrics.registry.get_sample_value("towline_model_swaps_total", {"model": model})


@pytest.fixture
def world(tmp_path):
    with open_database(tmp_path) as engine:
        world = Nodes(engine)
        world.restart(swap_wait=WAIT)
        yield world


def test_only_the_first_model_is_loaded_until_another_is_asked_for_whatever_the_order(world):
    world.add(a="mn", b="nm")
    world.live(3 * WAIT)
    assert world.serving() == [("m", "ab")]
    assert world.core.catalog.sharing_nodes_with("m") == ["n"]
    job = world.submit(model="n")
    world.live(4)
    assert (world.serving(), world.status(job)) == ([("n", "ab")], "finished")
    assert (world.swaps("n"), list(world.core.incidents)) == (1, [])


def test_a_job_that_is_cut_off_goes_on_where_it_was_and_is_not_blamed(world):
    world.add(a="mn", b="mn")
    layouts, long = world.layouts(), world.submit(max_tokens=30)
    world.live(1)
    world.submit(model="n", max_tokens=100)
    world.live(WAIT - 1)
    assert world.core.members.job_waits_for("n") == "its turn on the nodes that it shares with m"
    world.live(3)
    assert (world.serving(), world.status(long)) == ([("n", "ab")], "submitted")
    assert not world.core.ledger.suspicion.has_strikes(world.core.ledger.find(long))
    world.live(WAIT)
    assert (world.serving(), world.layouts()) == ([("m", "ab")], layouts)
    world.live(12 * WAIT)
    assert world.text(long) == "x" * 30


def test_with_workers_enough_each_model_has_its_own_and_a_long_queue_borrows_the_idle_ones(world):
    world.add(a="mn", b="mn", c="mn", d="mn")
    assert world.serving() == [("m", "ab"), ("n", "cd")]
    for _ in range(20):
        world.submit(max_tokens=100)
    world.live(4)
    assert world.serving() == [("m", "ab"), ("m", "cd")]
    job = world.submit(model="n", max_tokens=1)
    world.live(WAIT - 1)
    assert world.status(job) == "finished"


def test_a_worker_that_is_left_out_by_a_swap_does_not_take_the_whole_model(world):
    world.add(a="m", b="mn", c="n")
    world.submit(model="n")
    world.live(3 * WAIT)
    assert world.serving() == [("n", "bc")]
    assert "or a turn of m on the nodes that it shares" in world.poll("a").note
    world.submit()
    world.live(1)
    assert world.serving() == [("m", "ab")]


def test_a_model_that_needs_the_workers_of_two_busy_pipelines_gets_both(world):
    world.add(a="mno", b="pqo", stages=None)
    world.shrink("a", "o")
    world.shrink("b", "o")
    for model in "mnpq":
        world.submit(model=model, max_tokens=120)
        world.live(1)
    job = world.submit(model="o", max_tokens=1)
    world.live(3 * WAIT)
    assert world.status(job) == "finished"


def test_a_model_that_cannot_be_placed_says_why_and_holds_up_no_other(world):
    world.join("a", model="o", other_models=["m", "n"])
    world.shrink("a", "o")
    world.add(b="mn")
    world.submit(model="o")
    world.live(2 * WAIT)
    job = world.submit(model="n")
    world.live(5)
    assert world.status(job) == "finished"
    assert world.serving() == [("n", "ab")]
    assert "more memory" in world.core.members.job_waits_for("o")


def test_a_broken_pipeline_forms_again_with_its_model_and_a_spare_that_lists_it_second(world):
    world.add(a="mn", b="mn", c="mn")
    job = world.submit(model="n", max_tokens=20)
    world.live(2)
    ((_, members),) = world.serving()
    world.submit()
    world.kill(members[0])
    world.obey(*world.reports)
    assert world.serving() == [("n", "".join(world.reports))]
    world.live(1)
    assert world.status(job) == "running"


def test_the_last_worker_serves_both_models_alone_and_a_newcomer_prepares_for_the_one_in_turn(world):
    world.add(a="mn", b="mn")
    world.kill("b")
    job = world.submit(model="n")
    world.live(8)
    assert (world.serving(), world.status(job)) == ([("n", "a")], "finished")
    world.join("c", model="m", other_models=["n"])
    assert (world.poll("c").model, bool(world.poll("c").prepare)) == ("n", True)
    world.live(1)
    assert world.serving() == [("n", "ac")]


def test_a_drained_worker_is_given_no_other_model(world):
    world.add(a="mn", b="mn", c="mn")
    world.core.drain("b")
    world.submit(model="n")
    world.wait(1, alive="abc")
    world.obey("a", "c", "a", "c")
    assert world.poll("b").action == "break"
    world.kill("b")
    world.live(2)
    assert world.serving() == [("n", "ac")]


def test_turns_go_on_after_a_restart(world):
    world.add(a="mn", b="mn")
    running = world.submit(model="n", max_tokens=100)
    world.live(2)
    queued = world.submit()
    world.restart(swap_wait=WAIT)
    world.live(2)
    assert (world.serving(), world.status(running)) == ([("n", "ab")], "running")
    world.live(2 * WAIT)
    assert world.status(queued) == "finished"


def test_a_settled_cluster_is_not_formed_again_at_every_tick(world):
    world.add(a="m", b="m", c="m")
    with mock.patch.object(Forming, "next", return_value=None) as asked:
        for _ in range(20):
            asked.reset_mock()
            world.now += 1
            for report in world.reports.values():
                world.core.hear(report)
            world.core.tick()
    assert (asked.call_count, len(world.core.members.workers)) == (0, 3)
