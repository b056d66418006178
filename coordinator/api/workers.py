"""The routes that workers call. They speak MessagePack, and are no part of the public API."""

import asyncio
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from msgspec import DecodeError, Struct, convert, msgpack
from msgspec.structs import replace
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from ...comm.messages import (
    MEDIA_TYPE,
    PROTOCOL,
    Instruction,
    MetadataUpload,
    Part,
    Poll,
    Report,
    Results,
    ResultsAck,
    WorkerInfo,
)
from ...comm.relay_protocol import RelayPoll
from ..access import Caller
from ..errors import ApiError, Problem, bad_request, too_large
from ..protocol.job import Job
from ..protocol.model import RegisteredModel
from ..service.bridge import after
from ..service.service import Service
from ..topics import RELAYED, epoch_topic, worker_topic
from .http import CallerDep, ServiceDep, while_connected
from .middleware import MAX_WORKER_BYTES

_IDLE_SECONDS = 300.0  # after which a message counts as abandoned


@dataclass
class _Unfinished:
    message: str
    added_at: float = 0.0
    data: bytearray = field(default_factory=bytearray)


class Parts:
    """Reassembles workers' messages that come in parts, because a proxy may limit the size of a request.

    It holds one unfinished message for each sender, and `limit` bytes in all. A refusal drops the whole message.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._unfinished: dict[str, _Unfinished] = {}

    def add(self, part: Part, data: bytes, now: float) -> None:
        held = self._unfinished.pop(part.sender, None)
        if part.offset == 0:
            held = _Unfinished(part.message)
        if held is None or (held.message, len(held.data)) != (part.message, part.offset):
            raise _send_again("The coordinator lacks the start of this message, as it does after a restart.")
        size = part.offset + len(data)
        if size > self._limit:
            raise ApiError(too_large("A worker's message", self._limit))
        if size + sum(len(other.data) for other in self._unfinished.values()) > self._limit:
            raise _send_again("The coordinator is receiving too many large messages at once.")
        held.data += data
        held.added_at = now
        self._unfinished[part.sender] = held

    def finish(self, part: Part, data: bytes, now: float) -> bytearray:
        self.add(part, data, now)
        return self._unfinished.pop(part.sender).data

    def drop_abandoned(self, now: float) -> None:
        self._unfinished = {key: held for key, held in self._unfinished.items() if now < held.added_at + _IDLE_SECONDS}


def _send_again(message: str) -> ApiError:
    return ApiError(Problem(503, message, "send_again"))


router = APIRouter(prefix="/workers", include_in_schema=False)
Message = TypeVar("Message", bound=Struct)
T = TypeVar("T")
_parts = Parts(MAX_WORKER_BYTES)


@router.get("/protocol")
async def tell_protocol() -> dict[str, int]:
    """Lets a worker or `towline doctor` try its secret and compare protocols without joining."""
    return {"protocol": PROTOCOL}


@router.post("/join")
async def join(request: Request, service: ServiceDep, caller: CallerDep, protocol: int) -> Response:
    _check_protocol("worker", protocol)
    info = replace(await _read(request, WorkerInfo), invite=caller.invite, credential=caller.credential)
    return _reply(await service.call(service.core.join, info))


@router.post("/part", status_code=204)
async def part(request: Request, sender: str, message: str, offset: int) -> None:
    _parts.add(_own(request, Part(sender, message, offset)), await request.body(), time.monotonic())


@router.post("/metadata", status_code=204)
async def metadata(request: Request, service: ServiceDep) -> None:
    upload = await _read(request, MetadataUpload)
    await _call_as(request, upload.report, service.core.handle_report)
    model = await asyncio.to_thread(RegisteredModel, upload.model, upload.metadata, time.time())
    await _call_as(request, upload.report, lambda report: service.core.add_model(report, model))


async def poll(request: Request) -> Response:
    service: Service = request.app.state.service
    poll = await _read(request, Poll)
    try:
        return _reply(await while_connected(request.receive, _instruction(service, request.scope["caller"], poll)))
    except ClientDisconnect:
        await _call_as(request, poll.report, service.core.disconnect)
        raise


@router.post("/report", status_code=204)
async def report(request: Request, service: ServiceDep) -> None:
    await _call_as(request, await _read(request, Report), service.core.handle_report)


async def results(request: Request) -> Response:
    service: Service = request.app.state.service
    results, jobs = await _read(request, Results), service.core.jobs

    def receive() -> list[tuple[Job, RegisteredModel]] | ResultsAck:
        service.core.invites.check_results(request.scope["caller"], results.epoch)
        return jobs.receive(results) or jobs.settle(results, {})

    outcome = await service.call_inline_if(lambda: jobs.ends_nothing(results), receive)
    if isinstance(outcome, list):  # of jobs that need their replies written
        outcome = await service.call(jobs.settle, results, await service.replies(outcome))
    return _reply(outcome)


# Nearly all of a large cluster's requests are these, and FastAPI's handling would cost more than their work.
busy_routes = [Route(f"/workers/{each.__name__}", each, methods=["POST"]) for each in (results, poll)]


@router.post("/leave", status_code=204)
async def leave(request: Request, service: ServiceDep) -> None:
    await _call_as(request, await _read(request, Report), service.core.leave)


def _check_protocol(speaker: str, protocol: int) -> None:
    if protocol != PROTOCOL:
        mismatch = f"This {speaker} speaks protocol {protocol}, its coordinator {PROTOCOL}."
        raise bad_request(f"{mismatch} Install one Towline.")


async def _call_as(request: Request, report: Report, handle: Callable[[Report], T]) -> T:
    """Has the core handle a report, if the request's secret is the one that its worker joined with."""
    service: Service = request.app.state.service

    def checked() -> T:
        service.core.invites.check_speaker(request.scope["caller"], report.worker)
        return handle(report)

    return await service.call(checked)


@router.post("/relay")
async def relay(request: Request, service: ServiceDep, caller: CallerDep, protocol: int) -> Response:
    """The long poll of a `towline relay`."""
    _check_protocol("relay", protocol)
    poll = await _read(request, RelayPoll)
    with service.signals.listen(RELAYED) as listener:
        table = await service.call(service.core.poll_relay, caller, poll.address)
        if table.version == poll.version and await listener.wait(after(service.core.members.poll_seconds)):
            table = await service.call(service.core.edge_table, poll.address.id)
    return _reply(table)


async def _instruction(service: Service, caller: Caller, poll: Poll) -> Instruction:
    def answer_again() -> Instruction | None:
        service.core.invites.check_speaker(caller, poll.report.worker)
        return service.core.instruct(poll)

    def answer() -> Instruction | None:
        service.core.invites.check_speaker(caller, poll.report.worker)
        service.tracker.update(service.core.members.find(poll.report), poll.stats)
        return service.core.poll(poll)

    deadline = after(service.core.members.poll_seconds)
    topics = [worker_topic(poll.report.worker), *([epoch_topic(poll.rank0_epoch)] if poll.rank0_epoch else [])]
    with service.signals.listen(*topics) as listener:
        instruction = await service.call_inline_if(lambda: service.core.is_routine(poll), answer)
        while instruction is None:
            if not await listener.wait(deadline):
                return Instruction(action="continue", note=poll.note)
            instruction = await service.call(answer_again)
    return instruction


async def _read(request: Request, shape: type[Message]) -> Message:
    body: bytes | bytearray = await request.body()
    _parts.drop_abandoned(now := time.monotonic())
    try:
        if "offset" in request.query_params:
            last = convert(dict(request.query_params), Part, strict=False)
            body = _parts.finish(_own(request, last), bytes(body), now)
        return msgpack.decode(body, type=shape)
    except (DecodeError, RecursionError) as error:
        raise bad_request(f"That is not a worker's {shape.__name__}: {error}.") from None


def _own(request: Request, part: Part) -> Part:
    """So that nobody can add to, or drop, a message that came with another secret."""
    return replace(part, sender=f"{request.scope['caller'].credential.hex()}/{part.sender}")


def _reply(message: Struct) -> Response:
    return Response(msgpack.encode(message, enc_hook=array.tolist), media_type=MEDIA_TYPE)
