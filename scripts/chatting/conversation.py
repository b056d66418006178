"""The messages of `towline chat`, and the job that answers each."""

from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass

from ...client import Failure, JobFailed, Refused, TowlineError
from ...client.events import follow
from ...client.records import read_choices, read_job
from ...client.request import Submission, make_request
from ...client.routes import Routes
from ..console import CommandError

_FULL = "context_length_exceeded"


class ContextFull(CommandError):
    """The conversation has no room for the message."""


@dataclass(frozen=True)
class Remark:
    """For the user, and no part of the reply."""

    text: str


_RESET = Remark("That reply was lost with a worker. It starts again:")


def choose_model(routes: Routes, name: str | None) -> str:
    """Finds out, before anyone has typed a message, whether there is a model to talk to."""
    try:
        tokenizer = routes.tokenizer_info(name)
    except Refused as error:
        raise CommandError(f"{error} Choose one with --model." if error.status == 400 else str(error)) from error
    # Named from here on, so that a model which joins later does not make the choice unclear.
    name = name or str(routes.models()[0]["id"])
    if tokenizer["chat_template"] is None:
        raise CommandError(f"{name} has no chat template. Give it a text to go on from, with `towline submit`.")
    return name


class Conversation:
    def __init__(self, routes: Routes, model: str, system: str | None, options: Mapping[str, object]) -> None:
        self.model = model
        self._routes = routes
        self._options = {**options, "model": model}
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def forget(self) -> None:
        self._turns = []

    def answer(self, message: str) -> Generator[str | Remark, None, None]:
        """The reply, piece by piece. Closing it cancels the job. A message that got no reply at all is forgotten."""
        asked, pieces = {"role": "user", "content": message}, []
        try:
            with closing(self._run([*self._opening, *self._turns, asked])) as reply:
                for piece in reply:
                    if isinstance(piece, str):
                        pieces.append(piece)
                    elif piece is _RESET:
                        pieces.clear()
                    yield piece
        except (Refused, JobFailed) as error:
            failure = error.error if isinstance(error, JobFailed) else Failure(str(error), error.code)
            if failure.code != _FULL:
                raise
            raise ContextFull(f"The context is full. {failure.message.partition(' Shorten')[0]}") from error
        finally:
            if pieces:
                self._turns += [asked, {"role": "assistant", "content": "".join(pieces)}]

    def _run(self, messages: list[dict[str, str]]) -> Generator[str | Remark, None, None]:
        routes, submission = self._routes, Submission.of(make_request(messages, self._options))
        id, ended = None, False
        try:
            id = routes.submit(submission)
            with closing(follow(routes, id)) as events:
                for event in events:
                    if event.name == "tokens":
                        yield from (choice.text for choice in read_choices(event.data))
                    elif event.name == "reset":
                        yield _RESET
                    elif event.name == "end":
                        ended, result = True, read_job(event.data).result
                        assert result is not None
                        if result.choices[0].finish_reason == "length":  # `choices` raises if the job failed
                            limit = "--max-tokens" if self._options.get("max_tokens") else "the end of the context"
                            yield Remark(f"The reply was cut short by {limit}.")
                    elif event.data["status"] == "submitted":  # also when its pipeline has broken
                        cause = read_job(routes.job(id)).waiting_for
                        if cause not in (None, "its turn"):
                            yield Remark(f"Waiting for {cause}. Ctrl-C stops waiting.")
        finally:
            if not ended:
                with suppress(TowlineError):
                    routes.withdraw(id or submission)
