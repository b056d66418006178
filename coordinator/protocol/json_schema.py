"""Has the grammars that requests ask for compiled and checked, before a worker sees them."""

import atexit
import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

import msgspec

from ..access import current_owner
from ..errors import bad_request
from . import schema_compiler
from .bodies import ResponseFormat
from .schema_compiler import Compiled, Wanted

MAX_SCHEMA_BYTES = 128 << 10
MAX_SCHEMA_PARTS = 1000  # llguidance follows a schema by recursion, and a stack overflow would end the process
_REMEMBERED = 32  # for one owner
_REMEMBERED_IN_ALL = 128
ANSWER_PARAM = "response_format.json_schema"
PAST_LIMITS = f"A JSON schema can have {MAX_SCHEMA_BYTES >> 10} KB and {MAX_SCHEMA_PARTS} subschemas at most."
_ANY_OBJECT = Wanted(answer={"type": "object"})
_PAST_A_LIMIT = (-signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV)  # of CPU time, memory and stack


def answer_schema(wanted: ResponseFormat | None) -> dict[str, Any] | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return _ANY_OBJECT.answer
    if wanted.json_schema is None:
        raise bad_request(f"`{ANSWER_PARAM}` is required.", ANSWER_PARAM)
    if not is_within_limits(wanted.json_schema.definition):
        raise bad_request(PAST_LIMITS, ANSWER_PARAM)
    return wanted.json_schema.definition


def is_within_limits(schema: dict[str, Any]) -> bool:
    return len(msgspec.json.encode(schema)) <= MAX_SCHEMA_BYTES and _parts(schema) <= MAX_SCHEMA_PARTS


def needs_compiling(wanted: Wanted) -> bool:
    """If so, `compiled` may take a second."""
    return wanted != _ANY_OBJECT and (current_owner.get(), msgspec.json.encode(wanted)) not in _compiler.answers


def compiled(wanted: Wanted) -> Compiled:
    if wanted == _ANY_OBJECT:
        return Compiled(json.dumps(wanted.answer))
    return _compiler.compile(msgspec.json.encode(wanted))


class _Compiler:
    """The `schema_compiler` process. It starts with the first schema, and again after one that has ended it."""

    def __init__(self) -> None:
        # Requests mostly share a few schemas. They are kept by owner, or a quick answer would give another's away.
        self.answers: dict[tuple[str, bytes], Compiled] = {}  # oldest first
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)  # if this process is killed, that one reads the end of its input

    def compile(self, schema: bytes) -> Compiled:
        key = current_owner.get(), schema
        if answer := self.answers.get(key):  # without waiting for another's schema
            return answer
        with self._lock:
            answer = self.answers[key] = self.answers.get(key) or self._ask(schema)
            if len(own := [each for each in self.answers if each[0] == key[0]]) > _REMEMBERED:
                del self.answers[own[0]]
            if len(self.answers) > _REMEMBERED_IN_ALL:
                del self.answers[next(iter(self.answers))]
            return answer

    def _ask(self, schema: bytes) -> Compiled:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", schema_compiler.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of reach of Ctrl-C
            )
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        process.stdin.write(schema + b"\n")
        process.stdin.flush()
        if line := process.stdout.readline():
            return msgspec.convert(json.loads(line), Compiled)
        if process.wait() in _PAST_A_LIMIT:
            return Compiled(refusal=schema_compiler.TOO_COMPLEX)
        raise RuntimeError(f"The process that compiles JSON schemas ended with status {process.returncode}.")

    def _stop(self) -> None:
        if self._process is not None:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()


_compiler = _Compiler()


def _parts(schema: dict[str, Any]) -> int:
    """An upper bound on its subschemas: its objects and booleans, and the names that it requires."""
    count = 0
    pending: list[Any] = [schema]
    while pending:
        part = pending.pop()
        count += isinstance(part, dict | bool)
        if isinstance(part, dict):
            pending += part.values()
            required, properties = part.get("required"), part.get("properties")
            if isinstance(required, list):
                count += max(0, len(required) - (len(properties) if isinstance(properties, dict) else 0))
        elif isinstance(part, list):
            pending += part
    return count
