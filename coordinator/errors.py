"""Errors as OpenAI shapes them, for replies and for failed jobs."""

from msgspec import Struct


class Problem(Struct, frozen=True):
    """It is stored, so a new field needs a default."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None

    def body(self) -> dict[str, str | None]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}


class ApiError(Exception):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.message)
        self.problem = problem


def bad_request(message: str, param: str | None = None, code: str | None = None) -> ApiError:
    return ApiError(Problem(400, message, code, param))


def not_found(message: str, code: str, param: str | None = None) -> ApiError:
    return ApiError(Problem(404, message, code, param))


def conflict(message: str, code: str) -> ApiError:
    return ApiError(Problem(409, message, code))
