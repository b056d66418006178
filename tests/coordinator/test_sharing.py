"""Models that share nodes, as the coordinator decides for them."""

from unittest import mock

import pytest

from tests.support.messages import make_profile, make_worker
from tests.support.scratch_store import scratch_store
from tests.support.world import World
from towline.comm.messages import ModelStatus
from towline.coordinator.cluster.forming import Forming
from towline.coordinator.store.cluster import ClusterStore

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
                for job in list(self.core.jobs.leased(epoch).values()):
                    count = len(job.outputs[0].tokens)
                    self.post(epoch, job.id, count, b"x", ends=count + 1 == job.spec.max_tokens)

    def shrink(self, id, model):
        """From now on it has memory for only half of that model."""
        self.say(
            id,
            model_statuses=self.reports[id].model_statuses | {model: ModelStatus("f", make_profile(memory=7 * 10**8))},
        )

    def kill(self, id):
        self.core.leave(self.reports.pop(id))

    def serving(self):
        pipelines = self.core.members.pipelines.values()
        return sorted((each.model, "".join(sorted(worker.id for worker in each.workers))) for each in pipelines)

    def swaps(self, model):
        return self.core.metrics.registry.get_sample_value("towline_model_swaps_total", {"model": model})


@pytest.fixture
def world(tmp_path):
    with scratch_store(tmp_path) as engine:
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
    assert not world.core.jobs.poison.has_strikes(world.core.jobs.find(long))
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


def test_a_newcomer_serves_a_model_that_has_no_pipeline_before_it_speeds_up_another(world):
    world.restart(replicas=1, swap_wait=WAIT)
    for id in "ab":
        world.add(stages=None, **{id: "mn"})
    assert world.serving() == [("m", "a"), ("n", "b")]
    world.add(stages=None, c="mn")
    world.live(2)
    assert world.serving() == [("m", "ac"), ("n", "b")]


def test_a_job_that_is_cancelled_while_it_waits_causes_no_swap(world):
    world.add(a="mn", b="mn")
    world.submit(max_tokens=100)
    job = world.submit(model="n")
    world.live(WAIT - 1)
    world.core.jobs.cancel([job])
    world.live(3 * WAIT)
    assert (list(world.core.members.pipelines), world.status(job)) == ([1], "cancelled")


def test_a_job_is_not_refused_for_its_length_while_the_only_replica_that_can_hold_it_is_lent(world):
    world.join("small", stages=1)
    world.obey("small", cache_tokens=16)
    world.join("large", stages=1, other_models=["n"])
    world.live(1)
    jobs = [world.submit(max_tokens=8) for _ in range(12)]
    world.live(3)
    assert world.serving() == [("m", "large"), ("m", "small")]
    world.submit(model="n")
    world.live(3)
    assert world.serving() == [("m", "small"), ("n", "large")]
    world.core.jobs.cancel(jobs)
    long = world.submit(max_tokens=20)
    world.live(8 * WAIT)
    assert world.status(long) == "finished"


def test_a_coordinator_that_dies_between_a_swaps_two_epochs_loses_nothing(world):
    world.add(a="mn", b="mn")
    cut, waiting = world.submit(max_tokens=20), world.submit(model="n")
    with mock.patch.object(ClusterStore, "begin_epoch", side_effect=SystemExit), pytest.raises(SystemExit):
        world.live(2 * WAIT)
    world.restart(swap_wait=WAIT)
    for id in "ab":
        world.core.join(make_worker(id, other_models=["n"]))
    world.live(8 * WAIT)
    assert (world.text(cut), world.text(waiting)) == ("x" * 20, "x" * 4)
    assert [members for _, members in world.serving()] == ["ab"]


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


def test_a_settled_cluster_is_not_formed_again_at_every_tick_even_while_a_download_reports_progress(world):
    world.add(a="m", b="m", c="m")
    with mock.patch.object(Forming, "next", return_value=None) as asked:
        for second in range(20):
            asked.reset_mock()
            world.say("c", state="downloading", detail=f"{second} MB of 20 MB")
            world.wait(1, alive="abc")
    assert (asked.call_count, len(world.core.members.workers)) == (0, 3)


def test_a_long_queue_beside_a_busy_model_asks_for_no_layout(world):
    world.add(a="mn", b="mn", c="mn", d="mn")
    for model in "mn" * 10:
        world.submit(model=model, max_tokens=100)
    with mock.patch("towline.coordinator.cluster.forming.find_layout") as asked:
        world.live(2 * WAIT)
    assert (asked.call_count, world.serving()) == (0, [("m", "ab"), ("n", "cd")])
