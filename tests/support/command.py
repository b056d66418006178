"""Runs the commands that talk to a coordinator."""

import io
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

import pytest

from towline.scripts.main import main


@dataclass(frozen=True)
class Outcome:
    code: int
    out: str
    err: str


def towline(cluster, *arguments):
    """In this process, which saves starting Python. Tests of signals use `Process`."""
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    argv = ["towline", *map(str, arguments), "--coordinator", cluster.url]
    with mock.patch("sys.argv", argv), redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as exit:
        main()
    return Outcome(exit.value.code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
