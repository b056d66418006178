"""Has real processes write this release's state folder for test_states.py: `python -m tests.coordinator.write_state`.

Beside the database go the coordinator's answers about it, and the weights that its unfinished work needs.
"""

import json
import shutil
import signal
import socket
import sqlite3
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from tests.support.batches import batch_when, ended, numbered_requests, openai_client, start_batch
from tests.support.cluster import Cluster, wait_for

STATES = Path(__file__).parent / "states"
KEYED = {"model": "tiny", "prompt": "Tea 🍵\0", "max_tokens": 3, "echo": True, "logprobs": 2, "seed": 1}
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "seed": 2}
LONG = {"model": "tiny", "prompt": "Once upon", "max_tokens": 400, "ignore_eos": True, "temperature": 0}


def start_worker(cluster, model):
    return cluster.ready([cluster.start_worker(model, 1, "--served-name", "tiny", "--id", "only")])[0].process


def freeze_when(worker, condition):
    def frozen():
        worker.send_signal(signal.SIGSTOP)
        return condition() or worker.send_signal(signal.SIGCONT)

    wait_for(frozen)


def fill(cluster, model):
    """Returns the jobs' ids by what they stand for."""
    client = openai_client(cluster)
    jobs = {"failed": cluster.submit(model="tiny", prompt=[10**6]), "cancelled": cluster.submit(**CHAT)}
    cluster.post(f"/jobs/{jobs['cancelled']}/cancel")
    worker = start_worker(cluster, model)
    jobs["keyed"] = cluster.post("/jobs", KEYED, headers={"Idempotency-Key": "kept"}).json()["id"]
    jobs["chat"] = cluster.submit(**CHAT)
    jobs["undisturbed"] = cluster.submit(**LONG)
    for name in ("keyed", "chat", "undisturbed"):
        cluster.result(jobs[name])
    client.files.create(file=("résumé.jsonl", b"\xef\xbb\xbf{}\r\n\0"), purpose="batch")
    ended(client, start_batch(client, numbered_requests(2, max_tokens=2) + b"not JSON\n", metadata={"study": "ü"}))

    # Tokens are stored when an epoch ends, so this job loses one worker, and is leased to the next.
    jobs["half"] = cluster.submit(**LONG)
    freeze_when(worker, lambda: cluster.job(jobs["half"])["progress"]["completion_tokens"])
    worker.kill()
    wait_for(lambda: cluster.job(jobs["half"])["status"] == "submitted")
    worker = start_worker(cluster, model)
    freeze_when(worker, lambda: cluster.job(jobs["half"])["status"] == "running")
    cluster.job(jobs["half"], wait=3)  # its last poll runs out, so that nothing more is leased
    jobs["queued"] = cluster.submit(**CHAT)
    jobs["unchecked"] = cluster.submit(**CHAT | {"model": "absent"})
    batch = start_batch(client, numbered_requests(3, max_tokens=2), completion_window="30d")
    batch_when(client, batch, lambda now: now.status == "in_progress")
    wait_for(lambda: cluster.view()["jobs"]["submitted"] == 5)
    return jobs


def answers(cluster):
    """Everything that users can read, by path."""
    found = {}
    for listing in ("/jobs", "/v1/files", "/v1/batches"):
        for item in cluster.get(listing).json()["data"]:
            path = f"{listing}/{item['id']}"
            found[path] = cluster.get(path).json()
            if listing == "/v1/files":
                found[path]["content"] = cluster.get(f"{path}/content").text
    return found


def main():
    from tests.support.models import save_tiny_model

    folder = STATES / version("towline")
    folder.mkdir(parents=True)  # an earlier release's is never written over
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
        model = save_tiny_model(Path(scratch, "model"), num_attention_heads=2, tie_word_embeddings=True, **sizes)
        with Cluster(Path(scratch, "state")) as cluster:
            jobs = fill(cluster.start_coordinator("--silence-timeout", 60), model)
            known = {"jobs": jobs, "answers": answers(cluster)}
            cluster.coordinator.process.kill()
        with closing(sqlite3.connect(cluster.state / "towline.db")) as db:
            db.execute("VACUUM INTO ?", [str(folder / "towline.db")])  # one file, without its log
        shutil.copytree(model, folder / "model")
        (folder / "known.json").write_text(json.dumps(known, indent=1) + "\n")
        for path in folder.rglob("*.*"):
            for private in (scratch, str(Path.cwd()), socket.gethostname()):
                assert len(private) < 4 or private.encode() not in path.read_bytes(), f"{path} holds {private}"


if __name__ == "__main__":
    main()
