import torch

from tests.support.messages import make_worker
from towline.coordinator.cluster.assignments import assign
from towline.worker.epoch import Chore, Epoch, JobChanges
from towline.worker.watchdog import Watchdog


def test_a_chore_runs_between_messages_and_is_none_itself():
    (assignment,) = assign("p0", 1, [make_worker("a")], [(0, 4)], [], {}, 10)
    epoch, done = Epoch("m", assignment, None, torch.device("cpu"), Watchdog(None), None, None), []
    epoch.add_chore(Chore(lambda: done.append(1)))
    assert (epoch.has_messages, done) == (False, [1])  # or rank 0 would wait for one, with steps to run
    epoch.add_chore(Chore(lambda: done.append(2)))
    epoch.add_jobs(changes := JobChanges([], ["job"], []))
    assert (epoch.receive(), done) == (changes, [1, 2])
