"""The Python client of a coordinator. Never imports torch. Only the names in `__all__` are public."""

from ..comm.http import Refused, TowlineError, Unavailable
from .client import Client
from .flows.graph import Flow, Step
from .flows.schedule import Row
from .records import Choice, Failure, Job, JobFailed, Result, StreamReset, Token, ToolCall, Usage
from .request import Options, Prompt

__all__ = [
    "Choice",
    "Client",
    "Failure",
    "Flow",
    "Job",
    "JobFailed",
    "Options",
    "Prompt",
    "Refused",
    "Result",
    "Row",
    "Step",
    "StreamReset",
    "Token",
    "ToolCall",
    "TowlineError",
    "Unavailable",
    "Usage",
]
