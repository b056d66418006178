"""The routes that workers call. They speak MessagePack, and are no part of the public API."""

import asyncio
import time
from array import array
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from msgspec import DecodeError, Struct, convert, msgpack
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
    WorkerInfo,
)
from ..errors import bad_request
from ..protocol.model import Model
from ..topics import epoch_topic, worker_topic
from .gate import MAX_WORKER_BYTES
from .http import while_connected
from .parts import Parts
from .service import Served, Service
from .signals import after

router = APIRouter(prefix="/workers", include_in_schema=False)
Message = TypeVar("Message", bound=Struct)
_parts = Parts(MAX_WORKER_BYTES)


@router.get("/protocol")
async def tell_protocol() -> dict[str, int]:
    """Lets `towline doctor` try its token and compare protocols without joining."""
    return {"protocol": PROTOCOL}


@router.post("/join")
async def join(request: Request, service: Served, protocol: int) -> Response:
    if protocol != PROTOCOL:
        raise bad_request(f"This worker speaks protocol {protocol}, its coordinator {PROTOCOL}. Install one Towline.")
    return _reply(await service.call(service.core.join, await _read(request, WorkerInfo)))


@router.post("/part", status_code=204)
async def part(request: Request, sender: str, message: str, offset: int) -> None:
    _parts.add(Part(sender, message, offset), await request.body(), time.monotonic())


@router.post("/metadata", status_code=204)
async def metadata(request: Request, service: Served) -> None:
    upload = await _read(request, MetadataUpload)
    await service.call(service.core.hear, upload.report)
    model = await asyncio.to_thread(Model, upload.model, upload.metadata, time.time())
    await service.call(service.core.add_model, upload.report, model)


async def poll(request: Request) -> Response:
    service: Service = request.app.state.service
    poll = await _read(request, Poll)
    try:
        return _reply(await while_connected(request.receive, _instruction(service, poll)))
    except ClientDisconnect:
        await service.call(service.core.hang_up, poll.report)
        raise


@router.post("/report", status_code=204)
async def report(request: Request, service: Served) -> None:
    await service.call(service.core.hear, await _read(request, Report))


async def results(request: Request) -> Response:
    service: Service = request.app.state.service
    results, ledger = await _read(request, Results), service.core.ledger
    outcome = await service.call_lightly(
        lambda: ledger.ends_nothing(results), lambda: ledger.receive(results) or ledger.settle(results, {})
    )
    if isinstance(outcome, list):  # of jobs that need their replies written
        outcome = await service.call(ledger.settle, results, await service.replies(outcome))
    return _reply(outcome)


# Nearly all of a large cluster's requests are these, and FastAPI's handling would cost more than their work.
busy_routes = [Route(f"/workers/{each.__name__}", each, methods=["POST"]) for each in (results, poll)]


@router.post("/leave", status_code=204)
async def leave(request: Request, service: Served) -> None:
    await service.call(service.core.leave, await _read(request, Report))


async def _instruction(service: Service, poll: Poll) -> Instruction:
    def hear() -> Instruction | None:
        service.readings.hear(service.core.members.find(poll.report), poll.stats)
        return service.core.poll(poll)

    deadline = after(service.core.members.poll_seconds)
    topics = [worker_topic(poll.report.worker), *([epoch_topic(poll.rank0_epoch)] if poll.rank0_epoch else [])]
    with service.signals.listen(*topics) as listener:
        instruction = await service.call_lightly(lambda: service.core.is_routine(poll), hear)
        while instruction is None:
            if not await listener.wait(deadline):
                return Instruction(action="continue", note=poll.note)
            instruction = await service.call(service.core.instruct, poll)
    return instruction


async def _read(request: Request, shape: type[Message]) -> Message:
    body: bytes | bytearray = await request.body()
    _parts.drop_abandoned(now := time.monotonic())
    try:
        if "offset" in request.query_params:
            body = _parts.finish(convert(dict(request.query_params), Part, strict=False), bytes(body), now)
        return msgpack.decode(body, type=shape)
    except (DecodeError, RecursionError) as error:
        raise bad_request(f"That is not a worker's {shape.__name__}: {error}.") from None


def _reply(message: Struct) -> Response:
    return Response(msgpack.encode(message, enc_hook=array.tolist), media_type=MEDIA_TYPE)
