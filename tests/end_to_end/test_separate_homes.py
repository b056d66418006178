"""Workers behind separate NATs, with default settings, while someone records the network between them."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from tests.support.cluster import wait_for
from tests.support.exposed import ExposedCluster
from tests.support.models import Oracle
from tests.support.network import Network
from tests.support.replies import said
from tests.support.rig import DECODE, Reader, request
from tests.support.scores import PROMPTS, greedy_sequences, worst_error
from tests.support.traps import Trap
from tests.support.users import with_key
from towline.client.routes import Routes, follow
from towline.comm.invite import parse_invite

SAMPLE_BYTES = 16


@dataclass(frozen=True)
class Spy:
    """A trap, and a file of the first bytes of each step's output."""

    trap: Trap
    samples: Path

    def install(self):
        from towline.pipeline.stage import LocalStage

        self.trap.install()
        forward = LocalStage.forward

        def recorded(stage, *arguments, **options):
            output = forward(stage, *arguments, **options)
            with self.samples.open("ab") as file:
                file.write(output[0].numpy().tobytes()[:SAMPLE_BYTES])
            return output

        LocalStage.forward = recorded


def stream_through(harm, cluster, user, calm):
    """A job's events, while `harm` strikes in the middle of its answer."""
    shown = {each["pid"]: each["rank"] for each in cluster.view()["workers"]}
    (last,) = [worker for worker in cluster.workers if shown.get(worker.process.pid) == 1]
    last.trap.hold(DECODE)
    job = user.submit(**(body := request()))
    events = Reader(follow(Routes(cluster.url, api_key=user.key, ca_file=cluster.certificate), job))
    last.trap.wait_until_sprung()
    wait_for(lambda: any(event.name == "tokens" for event in events.items), "tokens to reach the reader")
    harm(last)
    last.trap.release()
    chunks = [event.data for event in events.to_the_end() if event.name == "tokens"]
    assert said(*chunks) == said(events.items[-1].data["result"]) == said(calm.complete(**body))
    return body["prompt"]


def test_they_join_by_an_invite_and_serve_through_every_loss_with_nothing_in_plain_text(tmp_path, tiny_model, served):
    samples = tmp_path / "activations"
    with Network() as network, ExposedCluster(network, tmp_path / "state") as cluster, network.capture() as capture:

        def add_home():
            trap = Trap(tmp_path / f"trap-{len(cluster.workers)}")
            flags = "--allow-model", tiny_model
            cluster.join(network.add_host_behind_nat(), invite, *flags, before=Spy(trap, samples).install).trap = trap

        def restart_coordinator(_):
            cluster.kill_coordinator()
            cluster.start_coordinator()

        cluster.start_coordinator()
        invite, user = cluster.secret_from("invite"), with_key(cluster, cluster.secret_from("keys", "add", "ada"))
        add_home()
        add_home()
        cluster.on_hub("models", "add", tiny_model, "--served-name", "tiny", "--stages", 2)
        first = cluster.pipeline(2)
        assert first["channels"] == ["relay"] and all(first["relays"])
        assert len({each["address"] for each in cluster.view()["workers"]}) == 1
        add_home()  # a spare

        sequences = greedy_sequences(oracle := Oracle(tiny_model))
        reply = user.complete(prompt=sequences, max_tokens=0, echo=True, logprobs=5)
        assert worst_error(reply["choices"], oracle, sequences) < 1e-3
        assert user.complete(prompt=PROMPTS[0], echo=True, max_tokens=1)["choices"][0]["text"].startswith(PROMPTS[0])

        prompts = [stream_through(lambda _: cluster.relay().kill(), cluster, user, served)]
        second = cluster.pipeline(2)
        assert second["epoch"] > first["epoch"]
        prompts.append(stream_through(restart_coordinator, cluster, user, served))
        assert cluster.pipeline(2)["epoch"] == second["epoch"], "the relay outlives the coordinator"
        prompts.append(stream_through(lambda worker: worker.kill(), cluster, user, served))
        assert cluster.pipeline(2)["channels"] == ["relay"]

    recorded = samples.read_bytes()
    activations = {recorded[start : start + SAMPLE_BYTES] for start in range(0, len(recorded), SAMPLE_BYTES)}
    token_ids = [code.encode(prompt[:8])[1:-1] for code in (msgspec.json, msgspec.msgpack) for prompt in prompts]
    secrets = [invite, parse_invite(invite, "The invite").token.hex(), cluster.key, user.key]
    assert len(activations) > 100
    assert not list(filter(capture.holds, [*activations, *token_ids, *secrets, PROMPTS[0], "Bearer ", "HTTP/1"]))
    # All that the homes sent went to the coordinator's port, and the capture saw it.
    to_hub = [data for flow, data in capture.streams.items() if flow[2:] == (cluster.hub.address, cluster.port)]
    assert sum(map(len, to_hub)) > sum(map(len, sequences)) * oracle.model.config.hidden_size * 4
    assert capture.holds("towline-relay/1"), "what TLS does not hide"
