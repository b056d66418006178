import json
import signal

from tests.scripts.command import towline
from tests.support.cluster import Process, wait_for

HOSTILE = "[red]x[/b] :smile: \x1b[2J\x9b\u202e\nnext"
SHOWN = r"[red]x[/b] :smile: \x1b[2J\x9b\u202e"


def test_stages_are_listed_by_rank_with_their_layers_and_prime(served):
    shown = towline(served, "status").out
    ranks = sorted(served.view()["workers"], key=lambda worker: worker["rank"])
    rows = [line.split() for line in shown.partition("RANK")[2].splitlines()[1:3]]
    expected = [[str(w["rank"]), w["id"], f"{w['layers'][0]}-{w['layers'][1] - 1}", "cpu", "ready"] for w in ranks]
    assert [row[:4] + row[-1:] for row in rows] == expected
    assert (
        "Pipeline {pipeline} ready, serving tiny\nepoch {epoch}, prime {prime_ip}:{nccl_port}".format(**ranks[0])
        in shown
    )


def test_json_holds_the_cluster_and_its_recent_jobs(served):
    served.result(id := served.submit(prompt="Hello", max_tokens=1))
    cluster = json.loads(towline(served, "status", "--json").out)
    assert (len(cluster["workers"]), cluster["recent_jobs"][0]["id"]) == (2, id)
    assert json.loads(towline(served, "status", id, "--json").out) == served.job(id)


def test_a_job_is_shown_in_full_and_its_text_stays_text(served):
    served.result(id := served.submit(prompt=HOSTILE, max_tokens=0, echo=True, logprobs=1))
    one, overview = towline(served, "status", id).out, towline(served, "status").out
    assert one.count(f"{SHOWN}\nnext") == 2  # the prompt, and its echo
    assert "LOGPROB" in one
    assert rf"{SHOWN}\nnext" in overview
    assert not {"\x1b", "\x9b", "\u202e"} & {*one, *overview}


def test_watching_a_job_ends_with_its_answer(served):
    id = served.submit(prompt="Hello", max_tokens=30, ignore_eos=True)
    outcome = towline(served, "status", id, "--watch")
    assert outcome.code == 0
    assert f"{id} finished, 30 tokens" in outcome.out
    assert "Answer (finish reason: length)" in outcome.out


def test_a_piped_watch_prints_changes_and_outlives_the_coordinator(cluster):
    id = cluster.start_coordinator().submit(prompt="Hello", model=HOSTILE)
    everything, job = (Process("status", *ids, "--watch", "--coordinator", cluster.url) for ids in ([], [id]))
    for watch in (everything, job):
        watch.says(f"{id} submitted, waiting for a worker that serves {SHOWN}")
    cluster.coordinator.process.kill()
    everything.says("coordinator not answering")
    cluster.start_coordinator().post(f"/jobs/{id}/cancel")

    assert job.exit_code() == 1
    everything.says("jobs: 1 cancelled")
    wait_for(lambda: sum("coordinator answering" in line for line in everything.lines) == 2)
    assert sum("No workers" in line for line in everything.lines) == 1
    everything.process.send_signal(signal.SIGINT)
    assert everything.exit_code() == 130


def test_a_watch_on_no_coordinator_fails_at_once(cluster):
    outcome = towline(cluster, "status", "--watch")
    assert outcome.code == 1
    assert f"No answer from the coordinator at {cluster.url}" in outcome.err
