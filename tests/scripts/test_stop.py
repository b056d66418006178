import re

from tests.support.cluster import wait_for
from tests.support.command import towline


def test_stop_ends_the_workers_and_leaves_the_coordinator_and_its_jobs(cluster, tiny_model):
    assert towline(cluster.start_coordinator(), "stop").out == "There are no workers to stop.\n"
    worker = cluster.start_worker(tiny_model, 2, "--served-name", "tiny", "--id", "lone")
    id = cluster.submit(prompt="Hello")
    cluster.ready([worker], spares=1)
    wait_for(lambda: "1 more worker" in cluster.view()["workers"][0]["detail"], "the spare to say what it waits for")
    assert re.search(r"lone .* spare +tiny\s+lone: waiting for 1 more worker", towline(cluster, "status").out)

    assert towline(cluster, "stop").out == "Told to stop: lone\n"
    assert worker.exit_code() == 0
    assert cluster.job(id)["status"] == "submitted"
    status = towline(cluster, "status").out
    assert "No workers" in status
    assert "Worker lone left: the coordinator said to stop" in status
