"""Responses in the store. Each is a chat job with the response's id, whose request also holds its items."""

import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar

import msgspec

from ..access import Caller
from ..errors import bad_request, not_found, reworded
from ..protocol.bodies import ChatBody, check_body
from ..protocol.job import Job
from ..protocol.response_bodies import Item, ItemReference, ResponseBody, read_item
from ..protocol.response_output import LATE, output_items, read_reply, response_id_of
from ..protocol.response_request import (
    Saved,
    Settings,
    chat_request,
    in_own_words,
    make_settings,
    read_saved,
    saved_with,
    size_before_saved,
)
from ..protocol.translation import Json
from ..store.files import is_blob
from ..store.jobs import TRANSIENT, Record
from .blobs import BlobStart, Part
from .pools import MEDIUM_BYTES, SMALL_BYTES
from .service import Service

T = TypeVar("T")

MAX_REFERENCED_BYTES = 32 << 20  # of the replies that one request's item references name
# The context does not bound a stored conversation: a prompt leaves out empty items, and may leave out reasoning.
MAX_ITEMS = 32768
MAX_CONVERSATION_BYTES = 16 << 20
_GONE = "It has been deleted, has expired, or was made with `store: false`."


@dataclass(frozen=True)
class Stored:
    record: Record
    saved: Saved
    result: Callable[[], bytes]  # reads the chat's reply, once it has finished


async def find(service: Service, caller: Caller, id: str) -> Record:
    if (record := await _record(service, caller, id)) is None:
        raise not_found(f"There is no response {id!r}. {_GONE}", "response_not_found")
    return record


async def read(service: Service, caller: Caller, id: str, use: Callable[[Stored], T]) -> T:
    """`use` runs on a thread, since a conversation may be long."""
    record = await find(service, caller, id)
    with holding(service, record.request, record.result):
        return await service.pools.run(_size(record), lambda: use(_stored(service, record)))


async def without_saved(service: Service, record: Record) -> list[Part] | None:
    """A response's chat request, less its second copy of the conversation. None for any other job."""
    if not _is_kept(record.id) or (request := record.request) is None:
        return None
    with holding(service, request):
        size = await service.pools.run(_size(record), lambda: size_before_saved(service.files.whole(request)))
    return [BlobStart(request.decode(), size) if is_blob(request) else request[:size], b"}"]


class NewResponse:
    """A request on its way to being a job."""

    def __init__(
        self, service: Service, caller: Caller, body: ResponseBody, previous: Record | None, sent_bytes: int
    ) -> None:
        self.size = sent_bytes + (_size(previous) if previous else 0)  # as `Pools` counts it
        if any(isinstance(item, ItemReference) for item in body.input):
            self.size += SMALL_BYTES
        self._service = service
        self._caller = caller
        self._body = body
        self._previous = previous
        self._id = ("resp_" if body.store else TRANSIENT) + uuid.uuid4().hex[:24]

    @classmethod
    async def of(cls, service: Service, caller: Caller, body: ResponseBody, sent_bytes: int) -> "NewResponse":
        if body.background and not body.store:
            raise bad_request("`background` needs `store`, or its response could not be retrieved.", "store")
        if (id := body.previous_response_id) is None:
            return cls(service, caller, body, None, sent_bytes)
        if (previous := await _record(service, caller, id)) is None:
            message = f"There is no previous response {id!r}. {_GONE} Send the whole conversation as `input`."
            raise bad_request(message, "previous_response_id", "previous_response_not_found")
        if previous.status != "finished":
            state = {"failed": "has failed", "cancelled": "was cancelled"}.get(previous.status, "has not ended yet")
            raise bad_request(f"Response {id} {state}, so it cannot be continued.", "previous_response_id")
        return cls(service, caller, body, previous, sent_bytes)

    async def submit(self) -> tuple[Job, Settings]:
        service, previous = self._service, self._previous
        with holding(service, *([previous.request, previous.result] if previous else [])):
            settings = await service.pools.run(self.size, make_settings, self._body)
            with reworded(partial(in_own_words, settings)):
                raw, chat = await service.pools.run(self.size, self._translate, settings)
                owner, attached = self._caller.user, not settings.background
                return await service.submit(raw, chat, owner=owner, attached=attached, id=self._id), settings

    def _translate(self, settings: Settings) -> tuple[bytes, ChatBody]:
        items = self._history() + self._input(settings)
        request = chat_request(self._body, items)
        chat = check_body(request, ChatBody)
        if self._body.store:
            request["metadata"] = saved = saved_with(settings, self._id, items)  # last, for `size_before_saved`
            if len(items) > MAX_ITEMS or len(saved.items) > MAX_CONVERSATION_BYTES:
                limit = f"{MAX_ITEMS:,} items and {MAX_CONVERSATION_BYTES >> 20} MB"
                message = f"A stored conversation can have {limit} at most. Send a shorter one as `input`."
                raise bad_request(message, "input", "context_length_exceeded")
        return msgspec.json.encode(request), chat

    def _history(self) -> list[Item]:
        if self._previous is None:
            return []
        stored = _stored(self._service, self._previous)
        output = output_items(stored.record.id, stored.saved.settings.tools, read_reply(stored.result()))
        return list(map(read_item, msgspec.json.decode(stored.saved.items) + output))

    def _input(self, settings: Settings) -> list[Item]:
        """A reference reads only its response's reply. The request too would be quadratic in a conversation."""
        room, named = MAX_REFERENCED_BYTES, set()

        @cache
        def output_of(id: str) -> dict[str, Json]:
            nonlocal room
            if not _is_kept(id) or (result := self._service.core.jobs.store.result(id, self._caller.sees)) is None:
                return {}
            with holding(self._service, result):
                reply = self._service.files.whole(result)
            if (room := room - len(reply)) < 0:
                limit = f"{MAX_REFERENCED_BYTES >> 20} MB"
                raise bad_request(f"Item references can name responses of {limit} in all, at most.", "input")
            return {_place(item["id"]): item for item in output_items(id, settings.tools, read_reply(reply))}

        items: list[Item] = []
        for number, item in enumerate(self._body.input):
            if not isinstance(item, ItemReference):
                items.append(item)
                continue
            param = f"input.{number}.id"
            if _place(item.id) in named:
                raise bad_request(f"`input` refers to the item {item.id!r} twice.", param)
            named.add(_place(item.id))
            # A stored reply has one item of each kind.
            if (found := output_of(response_id_of(item.id)).get(_place(item.id).removesuffix(f"_{LATE}"))) is None:
                raise not_found(f"No response has the output item {item.id!r}. {_GONE}", "item_not_found", param)
            if not item.id.endswith(LATE):
                items.append(read_item(found))
        return items


def _place(item: str) -> str:
    """A call's kind depends on the tools, which may have changed since."""
    return item.replace("ctc_", "fc_", 1)


def _is_kept(id: str) -> bool:
    return id.startswith("resp_") and not id.startswith(TRANSIENT)


async def _record(service: Service, caller: Caller, id: str) -> Record | None:
    store = service.core.jobs.store

    def visible() -> Record | None:
        return store.record(id) if caller.is_operator or store.owner(id) == caller.user else None

    return await service.call(visible) if _is_kept(id) else None


def _stored(service: Service, record: Record) -> Stored:
    whole = service.files.whole
    return Stored(record, read_saved(whole(record.request or b"")), partial(whole, record.result or b""))


def _size(record: Record) -> int:
    return sum(MEDIUM_BYTES + 1 if is_blob(part) else len(part) for part in (record.request, record.result) if part)


def holding(service: Service, *stored: bytes | None) -> ExitStack:
    """Keeps a job's request or result readable, even if its response is deleted meanwhile."""
    stack = ExitStack()
    for part in stored:
        if part and is_blob(part):
            stack.enter_context(service.files.hold(part.decode()))
    return stack
