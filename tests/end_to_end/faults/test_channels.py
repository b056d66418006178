"""Real gloo groups that cannot form."""

import socket

import pytest

from tests.support.cluster import free_port, wait_for
from tests.support.replies import said

BODY = {"model": "tiny", "prompt": [5, 6, 7], "max_tokens": 8, "seed": 1, "ignore_eos": True, "logprobs": 0}


def take_the_store_port():
    from towline.comm import process_group

    open_store = process_group.open_store

    def beside_a_squatter(host, port, timeout):
        with socket.create_server((host, port)):
            return open_store(host, port, timeout)

    process_group.open_store = beside_a_squatter


def block_the_store_port():
    """As behind a firewall: rank 2 finds nothing where the store should be."""
    from dataclasses import replace

    from towline.comm.process_group import TensorReceiver

    form = TensorReceiver._form
    TensorReceiver._form = lambda self, access: form(
        self, replace(access, port=free_port()) if self._edge.target_rank == 2 else access
    )


@pytest.mark.parametrize(
    ("fault", "channels", "cause"),
    [
        (take_the_store_port, ["inline"], "Address already in use"),
        (block_the_store_port, ["gloo", "inline"], "Connection refused"),
    ],
)
def test_an_edge_whose_group_cannot_form_is_inline_in_the_next_epoch(
    cluster, served, tiny_model, fault, channels, cause
):
    cluster.start_coordinator("--silence-timeout", 120)
    stages = len(channels) + 1
    for _ in range(stages):
        cluster.start_worker(tiny_model, stages, "--served-name", "tiny", before=fault)
    (second,) = wait_for(lambda: [each for each in cluster.view()["pipelines"] if each["epoch"] > 1], "a second epoch")
    assert (second["epoch"], second["channels"]) == (2, channels)
    assert said(cluster.complete(**BODY)) == said(served.complete(**BODY))
    message = cluster.view()["incidents"][-1]["message"]
    assert "go inline, not by gloo" in message
    assert cause in message
