"""Two pipelines of one model on one host."""

from tests.support.cluster import wait_for
from tests.support.replies import said
from tests.support.rig import DECODE, Rig, request


def test_replicas_share_the_load_and_take_over_each_others_jobs(tmp_path, tiny_model, served):
    with Rig(tmp_path, tiny_model, served, stages=2).start_coordinator() as rig:
        workers = rig.ready([rig.add_worker() for _ in range(4)])
        shown = rig.view()["workers"]
        assert len({each["port"] for each in shown} | {each["nccl_port"] for each in shown}) == 4 + 2

        for last in workers[2:]:
            last.trap.hold(DECODE)
        requests = [request() for _ in range(4)]
        jobs = [rig.submit(**body) for body in requests]
        for last in workers[2:]:
            last.trap.wait_until_sprung()
        wait_for(lambda: [each["jobs"] for each in rig.view()["pipelines"]] == [2, 2], "an even spread")

        doomed, lasting = (rig.shown(worker)["pipeline"] for worker in workers[2:])
        for worker in [worker for worker in workers if rig.shown(worker)["pipeline"] == doomed]:
            worker.kill()
        wait_for(lambda: [(p["id"], p["jobs"]) for p in rig.view()["pipelines"]] == [(lasting, 4)], "the jobs to move")
        workers[3].trap.release()
        assert [said(rig.result(job)) for job in jobs] == [said(served.complete(**body)) for body in requests]
