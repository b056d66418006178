"""What users import to talk to a coordinator. Never imports torch. Only the names in `__all__` are promised."""

from ..comm.http import Refused, TowlineError, Unavailable
from .client import Client
from .flows.graph import Flow
from .flows.rows import Row
from .flows.step import Step
from .records import Choice, Failure, Job, JobFailed, Result, StreamReset, Token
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
    "TowlineError",
    "Unavailable",
]
