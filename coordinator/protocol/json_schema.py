"""The JSON schema that a request's `response_format` asks for, checked before a worker sees it."""

import atexit
import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

import msgspec

from ..errors import bad_request
from . import schema_compiler
from .bodies import ResponseFormat

MAX_SCHEMA_BYTES = 128 << 10
MAX_SCHEMA_PARTS = 1000  # llguidance follows a schema by recursion, and a stack overflow would end the process
_REMEMBERED = 32
_PARAM = "response_format.json_schema"
_PAST_A_LIMIT = (-signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV)  # of CPU time, memory and stack


def needs_compiling(wanted: ResponseFormat | None) -> bool:
    """If so, `checked_schema` may take a second."""
    if wanted is None or wanted.type != "json_schema" or wanted.json_schema is None:
        return False
    return msgspec.json.encode(wanted.json_schema.definition) not in _compiler.answers


def checked_schema(wanted: ResponseFormat | None) -> str | None:
    """The grammar that the last stage enforces, or None."""
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return json.dumps({"type": "object"})
    if wanted.json_schema is None:
        raise bad_request(f"`{_PARAM}` is required.", _PARAM)
    schema = msgspec.json.encode(wanted.json_schema.definition)
    if len(schema) > MAX_SCHEMA_BYTES or _parts(wanted.json_schema.definition) > MAX_SCHEMA_PARTS:
        message = f"A JSON schema can have {MAX_SCHEMA_BYTES >> 10} KB and {MAX_SCHEMA_PARTS} subschemas at most."
        raise bad_request(message, _PARAM)
    answer = _compiler.compile(schema)
    if "refusal" in answer:
        raise bad_request(f"The JSON schema cannot be used: {answer['refusal']}", _PARAM)
    return answer["grammar"]


class _Compiler:
    """The `schema_compiler` process. It starts with the first schema, and again after one that has ended it."""

    def __init__(self) -> None:
        self.answers: dict[bytes, dict[str, str]] = {}  # oldest first. Requests mostly share a few schemas
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)  # if this process is killed, that one reads the end of its input

    def compile(self, schema: bytes) -> dict[str, str]:
        if answer := self.answers.get(schema):  # without waiting for another's schema
            return answer
        with self._lock:
            answer = self.answers[schema] = self.answers.get(schema) or self._ask(schema)
            if len(self.answers) > _REMEMBERED:
                del self.answers[next(iter(self.answers))]
            return answer

    def _ask(self, schema: bytes) -> dict[str, str]:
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
            return dict(json.loads(line))
        if process.wait() in _PAST_A_LIMIT:
            return {"refusal": schema_compiler.TOO_COMPLEX}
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
