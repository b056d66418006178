import io
import json
import signal

import pytest
from rich.console import Console

from tests.scripts.terminal import Terminal
from tests.support.cluster import Process, wait_for
from tests.support.command import towline
from towline.scripts.display.cluster_report import PLOTTED_SAMPLES, ClusterReport
from towline.scripts.display.watch import MeasurementTimer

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
    assert "\nprecision float32\n" in shown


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


def test_a_watch_in_a_terminal_is_live_and_gives_the_screen_back_when_killed(served):
    with Terminal(served, "status", "--watch") as terminal:
        terminal.shows("Ctrl-C stops watching.")
        served.result(id := served.submit(prompt="Hello", max_tokens=1))
        terminal.shows(id)
        terminal.process.terminate()
        terminal.shows("\x1b[?1049l")
        assert terminal.process.wait(60) == 128 + signal.SIGTERM


def test_a_watch_on_no_coordinator_fails_at_once(cluster):
    outcome = towline(cluster, "status", "--watch")
    assert outcome.code == 1
    assert f"No answer from the coordinator at {cluster.url}" in outcome.err


def report(busy=0.0, memory=6 * 10**8, done=0.41, name="node-17.lab.example-1", slow_paths=(), measured=True):
    """Two stages at work, and a worker that is downloading."""
    assignment = {"epoch": 3, "pipeline": "p0", "prime_ip": "192.168.100.200", "nccl_port": 29500}
    worker = {"model": "m", "offloaded": ["other"], "state": "ready", "detail": "", "draining": False}
    worker |= {"device": "cuda:0", "memory_used": memory, "memory_limit": 85 * 10**9, "busy": busy}
    worker |= {"tensor_parallel": 4, "link_delay": 0.025, "progress": None}
    worker |= {"dtype": "bfloat16", "quantization": "int8", "activation_bits": None}
    worker |= {"backend": "cuda", "slow_paths": []}
    newcomer = dict.fromkeys([*assignment, "rank", "layers", "busy", "link_delay"]) | {
        "id": "new",
        "state": "downloading",
    }
    if not measured:
        newcomer |= dict.fromkeys(["backend", "dtype", "quantization", "slow_paths"])
    on_cpu = {"device": "cpu", "backend": "reference", "dtype": "float32", "slow_paths": list(slow_paths)}
    workers = [
        worker | assignment | on_cpu | {"id": "first", "rank": 0, "layers": [0, 40]},
        worker | assignment | {"id": name, "rank": 1, "layers": [40, 80]},
        worker | newcomer | {"detail": f"{done * 10:.1f} GB of 10.0 GB", "progress": done},
    ]
    pipeline = {"id": "p0", "epoch": 3, "model": "m", "state": "ready", "jobs": 2, "slowest": 1, "kv_use": 0.25}
    data = {"workers": workers, "pipelines": [pipeline], "jobs": {"submitted": 5}, "incidents": [], "recent_jobs": []}
    samples = [{"tokens_per_second": 1200.0, "queue_length": 5, "first_token_seconds": 0.25}] * PLOTTED_SAMPLES
    samples[-1] = samples[-1] | {"queue_length": 40}
    return ClusterReport(data, samples)


def render(report, width):
    screen = Console(width=width, file=io.StringIO())
    screen.print(report.view())
    assert max(map(len, screen.file.getvalue().splitlines())) <= width
    return " ".join(screen.file.getvalue().split())


@pytest.mark.parametrize("name", ["node-17.lab.example-1", "a-very-long-name-" * 4, HOSTILE])
def test_the_essentials_fit_80_columns(name):
    shown = render(report(busy=1.0, name=name), 80)
    essentials = ["1,200 tokens/s", "5 waiting", "First token 250 ms", "KV cache 25% used", "41% 4.1 GB of 10.0 GB"]
    assert [each for each in [*essentials, "40-79 cuda:0 x4 0.6/85 GB 100%* 25 ms ready"] if each not in shown] == []
    assert "first: other offloaded" in shown
    assert "precision float32 + int8 on rank 0; bfloat16 + int8 on rank 1" in shown
    assert "new cuda:0 x4 bfloat16 + int8" in shown
    assert not {"\x1b", "\x9b", "\u202e"} & set(shown)


@pytest.mark.parametrize("width", [36, 45, 60, 70])
def test_a_narrow_screen_cuts_no_figure_short_and_plots_the_newest_samples(width):
    shown = render(report(busy=1.0), width)
    assert [each for each in ["first", "40-79", "0.6/85 GB", "100%*", "25 ms", "▁█"] if each not in shown] == []


@pytest.mark.parametrize("width", [36, 80])
def test_each_workers_backend_is_shown_and_its_slow_paths_follow_the_table_as_plain_text(width):
    slow = report(slow_paths=["Attention runs in plain PyTorch.", HOSTILE])
    shown = render(slow, width)
    assert "backend reference on rank 0; cuda on rank 1" in shown
    assert "new: backend cuda" in shown
    assert "first: slow path: Attention runs in plain PyTorch." in shown.partition("40-79")[2]
    assert rf"first: slow path: {SHOWN}\nnext" in shown
    assert "slow path" not in render(report(), width)
    assert "worker first: slow path: Attention runs in plain PyTorch." in slow.lines().values()


def test_a_worker_that_has_not_measured_its_model_shows_no_backend():
    shown = render(report(measured=False), 80)
    assert "new cuda:0 x4 - 0.6/85 GB downloading" in shown
    assert "new: backend" not in shown


def test_noise_changes_no_line_of_a_piped_watch():
    assert report().lines() == report(busy=0.3, memory=10**9, done=0.48).lines() != report(done=0.5).lines()
    assert (
        "pipeline p0 rank 1: device cuda:0 x4, memory 0.6/85 GB, busy 0%, link 25 ms, "
        "backend cuda, precision bfloat16 + int8, slowest" in report().measurements()
    )


def test_measurements_are_printed_now_and_then_while_there_is_work_and_once_after():
    timer = MeasurementTimer()
    assert [second for second in range(200) if timer.is_due(50 <= second < 65, second)] == [0, 50, 60, 70]
