"""Puts together the workers' messages that come in parts, because a proxy may limit the size of a request."""

from dataclasses import dataclass, field

from ...comm.messages import Part
from ..errors import ApiError, Problem

_IDLE_SECONDS = 300.0  # after which a message counts as abandoned


@dataclass
class _Unfinished:
    message: str
    added_at: float = 0.0
    data: bytearray = field(default_factory=bytearray)


class Parts:
    """Holds one unfinished message for each sender, and `limit` bytes in all. A refusal drops the whole message."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._unfinished: dict[str, _Unfinished] = {}

    def add(self, part: Part, data: bytes, now: float) -> None:
        held = self._unfinished.pop(part.sender, None)
        if part.offset == 0:
            held = _Unfinished(part.message)
        if held is None or (held.message, len(held.data)) != (part.message, part.offset):
            raise _come_back("The coordinator lacks the start of this message, as it does after a restart.")
        size = part.offset + len(data)
        if size > self._limit:
            problem = Problem(413, f"A worker's message can be {self._limit >> 20} MB at most.", "request_too_large")
            raise ApiError(problem)
        if size + sum(len(other.data) for other in self._unfinished.values()) > self._limit:
            raise _come_back("The coordinator is receiving too many large messages at once.")
        held.data += data
        held.added_at = now
        self._unfinished[part.sender] = held

    def finish(self, part: Part, data: bytes, now: float) -> bytearray:
        self.add(part, data, now)
        return self._unfinished.pop(part.sender).data

    def drop_abandoned(self, now: float) -> None:
        self._unfinished = {key: held for key, held in self._unfinished.items() if now < held.added_at + _IDLE_SECONDS}


def _come_back(message: str) -> ApiError:
    return ApiError(Problem(503, message, "send_again"))
