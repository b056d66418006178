"""What users import to talk to a coordinator. Never imports torch. Only the names in `__all__` are promised."""

from ..comm.http import Refused, TowlineError, Unavailable
from .client import Client
from .records import Choice, Failure, Job, JobFailed, Result, Token
from .request import Options, Prompt

__all__ = [
    "Choice",
    "Client",
    "Failure",
    "Job",
    "JobFailed",
    "Options",
    "Prompt",
    "Refused",
    "Result",
    "Token",
    "TowlineError",
    "Unavailable",
]
