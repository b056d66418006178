"""Errors, for replies and for failed jobs, in OpenAI's format and in Anthropic's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from loguru import logger
from msgspec import Struct

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class Problem(Struct, frozen=True):
    """It is stored, so a new field needs a default."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None

    def body(self) -> dict[str, str | None]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}

    def anthropic_body(self) -> dict[str, object]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        # Claude Code knows by these very words that it must compact a conversation.
        opening = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": kind, "message": opening + self.message, **details}}


OWN_ERROR = Problem(500, "The coordinator met an error of its own. Its log has the details.")


class ApiError(Exception):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.message)
        self.problem = problem


@contextmanager
def reworded(in_own_words: Callable[[Problem], Problem]) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise ApiError(in_own_words(error.problem)) from None


def bad_request(message: str, param: str | None = None, code: str | None = None) -> ApiError:
    return ApiError(Problem(400, message, code, param))


def not_found(message: str, code: str, param: str | None = None) -> ApiError:
    return ApiError(Problem(404, message, code, param))


def conflict(message: str, code: str) -> ApiError:
    return ApiError(Problem(409, message, code))


def too_large(what: str, limit: int, remedy: str = "") -> Problem:
    return Problem(413, f"{what} can be {limit >> 20} MB at most.{remedy}", "request_too_large")


def cancelled(job: str | None) -> Problem:
    # Not 409 or 5xx, which OpenAI's clients would answer by submitting it again.
    return Problem(400, f"Job {job} was cancelled.", "cancelled")


def refusal(error: Exception) -> Problem:
    """The error to record for a stored request, even after a bug of ours: retrying it would block the queue."""
    if isinstance(error, ApiError):
        return error.problem
    logger.opt(exception=error).error("A request could not be checked")
    return OWN_ERROR
