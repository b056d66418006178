import os
import socket
import threading
import time
from concurrent.futures import wait
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from msgspec.structs import replace

from tests.comm.checks import assert_steps_go_round, settles_to
from tests.comm.ranks import (
    LONG_TIMEOUT,
    SHORT_TIMEOUT,
    TIMEOUT,
    Rank,
    RemoteRank,
    activations,
    connect,
    form,
    make_assignments,
    same,
    step,
    usage,
)
from tests.support.cluster import free_port, wait_for
from tests.support.forwarder import Forwarder, Link
from towline.comm import process_group, ring
from towline.comm.frames import RingLimits, Span, Step
from towline.comm.ring import Arrival, RingBroken, RingError


@pytest.mark.parametrize(
    "channels",
    [["gloo"], ["inline"], ["gloo", "gloo"], ["inline", "inline"], ["gloo", "inline"], ["inline", "gloo"]],
    ids="-".join,
)
def test_frames_and_tensors_go_round_in_order_and_unchanged(auto_close, channels):
    ranks = [auto_close(RemoteRank()) for _ in range(len(channels) + 1)]
    form(ranks, channels)
    assert_steps_go_round(ranks)


@pytest.mark.gpu
def test_nccl_carries_tensors_between_two_ranks_on_one_gpu(auto_close):
    # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    ranks = [auto_close(RemoteRank("cuda:0", NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo")) for rank in range(2)]
    for channel in "nccl", "inline", "nccl":
        ranks.reverse()
        form(ranks, [channel])
        assert_steps_go_round(ranks)
    ranks[0].kill()
    assert isinstance(ranks[1].take(), RingBroken)
    ranks[1].leave()


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_a_ring_forms_over_ipv6(auto_close):
    ranks = [auto_close(Rank(address="::1")) for _ in range(3)]
    form(ranks, ["gloo", "inline"], "::1")
    assert_steps_go_round(ranks)


def test_a_frame_larger_than_one_part_arrives_whole(auto_close):
    ranks = [auto_close(Rank()), auto_close(Rank())]
    form(ranks, ["inline"])
    frame = Step(0, [Span(0, 0, 1, list(range(200_000)))])
    ranks[0].send(frame)
    assert ranks[1].take() == Arrival(frame, None)


def test_rings_form_again_in_any_order_and_leak_nothing(auto_close):
    ranks = [auto_close(RemoteRank()) for _ in range(3)]

    def every_order():
        for channels in ["gloo", "gloo"], ["gloo"], ["inline", "gloo"], ["inline"]:
            for _ in ranks:
                ranks.append(ranks.pop(0))
                members = ranks[: len(channels) + 1]
                form(members, channels)
                assert_steps_go_round(members, rows=[2, 600])
                members[0].send(step(99), activations(0, 600))  # never taken, and must not show in the next epoch
        for rank in ranks:
            rank.leave()

    every_order()
    before = [(rank, rank.usage()) for rank in ranks]
    every_order()
    for rank, limits in before:
        assert settles_to(rank.usage, limits)


@pytest.mark.parametrize("late", [0, 1, 2])
def test_no_timeout_runs_while_a_neighbour_is_late(auto_close, monkeypatch, late):
    limit = timedelta(seconds=SHORT_TIMEOUT)
    ranks = [auto_close(Rank()) for _ in range(3)]
    assignments = make_assignments(ranks, ["gloo", "gloo"])
    early = [rank for rank in range(3) if rank != late]
    if late == 2:  # the first edge does form meanwhile, and a busy machine must not fail it
        for rank in early:
            ranks[rank].begin(assignments[rank])
        ranks[0].connected()
    with monkeypatch.context() as patch:
        for module in process_group, ring:
            patch.setattr(module, "FORMING_LIMIT", limit)
        if late != 2:
            for rank in early:
                ranks[rank].begin(assignments[rank])
        waiting = ranks[late - 1]
        assert not wait([waiting.connecting], 1.5 * SHORT_TIMEOUT).done
    assert "the link from rank" in wait_for(lambda: waiting.waited_for)[-1]
    ranks[late].begin(assignments[late])
    for rank in ranks:
        rank.connected()
    assert_steps_go_round(ranks, rows=[1])


@pytest.mark.parametrize("alone", [0, 1])
def test_closing_ends_the_wait_for_a_neighbour(auto_close, alone):
    ranks = [auto_close(Rank()), auto_close(Rank())]
    rank = ranks[alone]
    rank.begin(make_assignments(ranks, ["gloo"])[alone])
    assert not wait([rank.connecting], 0.1).done
    with pytest.raises(RingError, match="not up yet"):
        rank.send(RingLimits(1, 1, 1))
    rank.leave()
    with pytest.raises(RingError, match="closed"):
        rank.connected()
    assert rank.inbox.empty()


@pytest.mark.skipif(torch.distributed.is_nccl_available(), reason="needs a torch without NCCL")
def test_a_group_that_cannot_form_fails_both_ends(auto_close):
    ranks = [auto_close(Rank()), auto_close(Rank())]
    for rank, assignment in zip(ranks, make_assignments(ranks, ["nccl"]), strict=True):
        rank.begin(assignment)
    errors = [rank.connecting.exception(TIMEOUT) for rank in ranks]
    assert all(isinstance(error, RingError) for error in errors)
    failure = ranks[0].ring.group_failure or ranks[1].ring.group_failure
    assert failure.edge == ("worker-0", "worker-1")
    assert "nccl group" in failure.cause


def test_a_group_that_hangs_as_it_forms_is_given_up(auto_close, monkeypatch):
    ranks, released = [auto_close(Rank()), auto_close(Rank())], threading.Event()
    monkeypatch.setattr(ring, "FORMING_LIMIT", timedelta(seconds=0.1))
    monkeypatch.setattr(ring, "_CLOSE_SECONDS", 0.1)
    monkeypatch.setattr(process_group.TensorChannel, "_form", lambda *_: released.wait(TIMEOUT))
    for rank, assignment in zip(ranks, make_assignments(ranks, ["gloo"]), strict=True):
        rank.begin(assignment)
    errors = [rank.connecting.exception(TIMEOUT) for rank in ranks]
    failure = ranks[0].ring.group_failure or ranks[1].ring.group_failure
    released.set()
    assert all(isinstance(error, RingError) for error in errors)
    assert failure.edge == ("worker-0", "worker-1")
    assert "did not form in 0.1 s" in failure.cause


def test_a_store_that_cannot_open_fails_its_own_edge(auto_close, monkeypatch):
    monkeypatch.setattr(ring, "_PEER_LOSS_SECONDS", 0)
    ranks = [auto_close(Rank()) for _ in range(3)]
    with socket.create_server(("127.0.0.1", ranks[1].store_port)):
        for rank, assignment in zip(ranks, make_assignments(ranks, ["gloo", "gloo"]), strict=True):
            rank.begin(assignment)
        with pytest.raises(RingError, match=f"store cannot open at 127.0.0.1:{ranks[1].store_port}"):
            ranks[1].connected()
    assert ranks[1].ring.group_failure.edge == ("worker-1", "worker-2")


def test_a_group_is_not_reported_as_failed_when_its_other_end_has_left(auto_close, monkeypatch):
    ranks = [auto_close(Rank()), auto_close(Rank())]
    monkeypatch.setattr(ring, "_PEER_LOSS_SECONDS", TIMEOUT)
    reset = threading.Event()

    def form_group(edge, store):
        if edge.assignment.rank == 0:
            assert reset.wait(TIMEOUT)
            ranks[0].ring.close()
        reset.set()
        raise RuntimeError("Connection reset by peer")

    monkeypatch.setattr(process_group, "_form_group", form_group)
    for rank, assignment in zip(ranks, make_assignments(ranks, ["gloo"]), strict=True):
        rank.begin(assignment)
    assert all(isinstance(rank.connecting.exception(TIMEOUT), RingError) for rank in ranks)
    assert [rank.ring.group_failure for rank in ranks] == [None, None]


def test_nccls_watchdog_is_told_not_to_end_the_process_by_variables_that_torch_reads():
    with mock.patch.dict(os.environ, {"TORCH_NCCL_NONBLOCKING_TIMEOUT": "7"}, clear=True):
        process_group.configure_nccl("127.0.0.1")
        settings = dict(os.environ)
    assert settings["TORCH_NCCL_NONBLOCKING_TIMEOUT"] == "7"
    header = Path(torch.__file__).with_name("include") / "torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp"
    for name in ("ASYNC_ERROR_HANDLING", "ENABLE_MONITORING", "RETHROW_CUDA_ERRORS", "WAIT_TIMEOUT_DUMP_MILSEC"):
        assert settings[f"TORCH_NCCL_{name}"] == "0"
        assert f'"TORCH_NCCL_{name}"' in header.read_text()


def leave_and_check_threads(rank):
    """Closing gives up on a stuck thread after a while. Here it has long enough that only a stuck one is left."""
    with mock.patch.object(ring, "_CLOSE_SECONDS", TIMEOUT):
        rank.leave()
    assert [thread.name for thread in rank.ring._threads if thread.is_alive()] == []


@pytest.mark.parametrize("channel", ["gloo", "inline"])
@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
@pytest.mark.parametrize("fate", ["kill", "freeze"])
def test_a_peer_lost_in_mid_transfer_breaks_the_ring_once_and_leaves_nothing_behind(auto_close, channel, victim, fate):
    survivor, spare, lost = auto_close(Rank()), auto_close(Rank()), auto_close(RemoteRank())
    silence = SHORT_TIMEOUT if fate == "freeze" else LONG_TIMEOUT
    form([survivor, spare], [channel], silence=silence)  # whatever starts on first use starts now
    survivor.leave()
    spare.leave()
    before = usage()
    ranks = [survivor, lost] if victim else [lost, survivor]
    form(ranks, [channel], silence=silence)

    big = torch.empty(4096 if channel == "gloo" else 512, 4096)  # inline is slower
    for number in range(3):
        if victim:
            survivor.send(step(number), big)
        else:
            lost.send_zeros(step(number), *big.shape)
    if victim:  # once the first has arrived, the next is under way
        lost.discard()
    else:
        assert survivor.take().frame == step(0)
    getattr(lost, fate)()

    while isinstance(event := survivor.take(), Arrival):
        assert not event.tensor.numpy().any()
    for rank, each in enumerate(ranks):
        assert f"rank {rank} (worker-{rank} at 127.0.0.1:{each.port})" in event.cause
    survivor.send(RingLimits(1, 1, 1))
    leave_and_check_threads(survivor)
    assert survivor.inbox.empty()
    assert settles_to(usage, before)

    form([survivor, spare], [channel])
    assert_steps_go_round([survivor, spare], rows=[1])


def test_closing_does_not_wait_for_a_frozen_peer(auto_close):
    ranks = [auto_close(Rank()), auto_close(RemoteRank())]
    form(ranks, ["gloo"], silence=LONG_TIMEOUT)
    ranks[1].freeze()
    ranks[0].send(step(0), torch.empty(4096, 4096))
    leave_and_check_threads(ranks[0])
    ranks[0].leave()
    assert ranks[0].inbox.empty()


def test_a_header_leaves_even_while_the_call_that_sends_its_tensor_is_held_up(auto_close):
    ranks, announced = [auto_close(Rank()), auto_close(Rank())], threading.Event()
    form(ranks, ["gloo"])
    sender, receiver = ranks[0].ring._sender, ranks[1].ring._receiver
    send, receive = sender.send, receiver.receive
    sender.send = lambda tensor: announced.wait(TIMEOUT) and send(tensor)
    receiver.receive = lambda meta: announced.set() or receive(meta)
    ranks[0].send(step(0), activations(0, 1))
    assert same(ranks[1].take().tensor, activations(0, 1))


def test_closing_says_when_nccls_abort_hangs(auto_close, monkeypatch):
    monkeypatch.setattr(ring, "_CLOSE_SECONDS", 0.5)
    monkeypatch.setattr(ring, "_ABORT_SECONDS", 0.6)
    ranks, released = [auto_close(Rank()), auto_close(Rank())], threading.Event()
    ranks[0].assign(make_assignments(ranks, ["nccl"])[0])
    ranks[0].ring._sender._group = SimpleNamespace(abort=released.wait)  # there is no making the real one hang
    try:
        assert not ranks[0].ring.close()
    finally:
        released.set()
    wait_for(ranks[0].ring.close)


def test_a_peer_that_holds_the_gil_is_not_taken_for_dead(auto_close):
    ranks = [auto_close(Rank()), auto_close(RemoteRank())]
    form(ranks, ["gloo"], silence=SHORT_TIMEOUT)
    ranks[1].hold_the_gil(1.8 * SHORT_TIMEOUT)
    assert_steps_go_round(ranks, rows=[1])


def test_a_message_that_takes_longer_than_the_silence_limit_still_arrives(auto_close):
    ranks = [auto_close(Rank()), auto_close(Rank())]
    tensor = activations(0, 2048, 256)
    with Forwarder(ranks[1].port) as forwarder:
        forwarder.link = Link(bits_per_second=8 * tensor.nbytes / (2 * SHORT_TIMEOUT))
        first, last = make_assignments(ranks, ["inline"], silence=SHORT_TIMEOUT)
        detour = [first.members[0], replace(first.members[1], port=forwarder.port)]
        connect(
            ranks,
            [
                replace(first, members=detour),
                replace(last, members=[replace(first.members[0], port=free_port()), first.members[1]]),
            ],
        )
        started = time.monotonic()
        ranks[0].send(step(0), tensor)
        assert ranks[1].inbox.empty()  # sending did not wait for it
        assert same(ranks[1].take().tensor, tensor)
        assert time.monotonic() - started > 1.5 * SHORT_TIMEOUT
        assert ranks[0].inbox.empty()


def test_a_ring_on_loopback_listens_nowhere_else(auto_close):
    ranks = [auto_close(RemoteRank()), auto_close(RemoteRank())]
    form(ranks, ["gloo"])
    sockets = [each for rank in ranks for each in psutil.Process(rank.process.pid).net_connections()]
    listening = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
    assert {ranks[0].port, ranks[1].port} < {address.port for address in listening}
    assert {address.ip for address in listening} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("rank", "tensor", "complaint"),
    [
        (0, torch.zeros(3), "rows, width"),
        (0, torch.zeros(2, 2, dtype=torch.int32), "floating-point"),
        (0, torch.zeros(1, 1).expand(1 << 15, 1 << 15), "over the limit"),
        (1, torch.zeros(2, 2), "carries no tensors"),
    ],
)
def test_a_tensor_that_cannot_be_sent_is_refused_and_harms_nothing(auto_close, rank, tensor, complaint):
    ranks = [auto_close(Rank()), auto_close(Rank())]
    form(ranks, ["gloo"])
    with pytest.raises(ValueError, match=complaint):
        ranks[rank].send(step(0), tensor)
    assert_steps_go_round(ranks, rows=[1])
