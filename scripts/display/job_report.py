"""`towline status JOB`: one job in full. Also the lists of jobs that other reports end with."""

import json
import time
from collections.abc import Mapping, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from ...client import Job
from ...client.records import Json, read_job
from ..console import escape_line, escape_text
from .tables import table, token_table

RECENT_JOBS = 10
_PREVIEW_CHARACTERS = 60
_COLOURS = {"ready": "green", "finished": "green", "running": "cyan", "failed": "red", "cancelled": "dim"}
_LABEL_WIDTH = 10


class JobReport:
    active = False

    def __init__(self, data: Json) -> None:
        self.data = data
        self._job = read_job(data)
        self.exit_code = int(self._job.error is not None) if self._job.ended else None

    def view(self) -> RenderableType:
        job = self._job
        options = {name: value for name, value in (job.request or {}).items() if value is not None}
        prompt = options.pop("messages", None) or options.pop("prompt", "")
        options.pop("model", None)
        tools = options.pop("tools", [])
        facts = {
            "Job": job.id,
            "User": job.user,
            "Status": state(job.status),
            "Waits for": job.waiting_for,
            "Error": job.error.message if job.status == "failed" and job.error else None,
            "Model": job.model,
            "Times": _times(job),
            "Tokens": job.prompt_tokens and _tokens(job),
            "Options": options and json.dumps(options, ensure_ascii=False),
        }
        parts: list[RenderableType] = [_fact(label, value) for label, value in facts.items() if value]
        if tools:
            parts += _section("Tools", "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
        parts += _section("Prompt", prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False))
        choices = job.result.choices if job.result and not job.error else ()
        for choice in choices:
            number = "" if len(choices) == 1 else f" {choice.index}"
            if choice.reasoning:
                parts += _section(f"Reasoning{number}", choice.reasoning)
            parts += _section(f"Answer{number} (finish reason: {choice.finish_reason})", choice.text)
            if choice.tool_calls:
                parts += _section(f"Calls{number}", "\n".join(map(str, choice.tool_calls)))
            if choice.tokens:
                parts += [Text(), token_table(choice)]
        return Group(*parts)

    def lines(self) -> dict[str, str]:
        return {self._job.id: job_line(self._job)}

    def measurements(self) -> list[str]:
        return []


def state(name: str) -> Text:
    return Text(escape_line(name), _COLOURS.get(name, "yellow"))


def clock(seconds: float) -> str:
    today = time.localtime(seconds)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M:%S" if today else "%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def delay_or_error(job: Job) -> str | None:
    """Why a job has no answer, where its status does not say."""
    if job.waiting_for:
        return f"waiting for {job.waiting_for}"
    return job.error.message if job.error and job.status == "failed" else None


def job_line(job: Job) -> str:
    return f"{job.id} {job.status}, {delay_or_error(job) or f'{job.completion_tokens} tokens'}"


def job_lines(newest_first: Sequence[Job]) -> dict[str, str]:
    return {job.id: f"{job.id} running" if job.status == "running" else job_line(job) for job in reversed(newest_first)}


def counts_line(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {status}" for status, count in counts.items() if count) or "none"


def jobs_table(jobs: Sequence[Job], with_users: bool = False) -> RenderableType:
    headers = ("JOB", *["USER"] * with_users, "STATUS", "TOKENS", "PROMPT")
    return table(headers, [(job.id, *[job.user or "-"] * with_users, *_cells(job)) for job in jobs])


def _cells(job: Job) -> tuple[str | Text, ...]:
    why, prompt = delay_or_error(job), escape_line(job.preview)
    preview = Text(prompt) if why else Text(prompt, no_wrap=True, overflow="ellipsis")
    preview.truncate(_PREVIEW_CHARACTERS, overflow="ellipsis")
    if why:
        preview.append(f"\n{escape_line(why)}", "yellow")
    return state(job.status), str(job.completion_tokens), preview


def _tokens(job: Job) -> str:
    usage = job.result.usage if job.result else None
    cached = f" ({usage.cached_tokens} cached)" if usage and usage.cached_tokens else ""
    reasoning = f" ({usage.reasoning_tokens} of reasoning)" if usage and usage.reasoning_tokens else ""
    return f"{job.prompt_tokens} in the prompt{cached}, {job.completion_tokens} generated{reasoning}"


def _times(job: Job) -> str:
    times = f"submitted at {clock(job.created_at)}"
    if job.started_at is not None:
        times += f", waited {job.started_at - job.created_at:.2f} s"
        if job.ended_at is not None:
            times += f", ran {job.ended_at - job.started_at:.2f} s"
    return times


def _fact(label: str, value: object) -> Text:
    shown = value if isinstance(value, Text) else escape_line(str(value))
    return Text.assemble((label.ljust(_LABEL_WIDTH), "bold"), shown)


def _section(title: str, text: str) -> list[RenderableType]:
    return [Text(), Text(title, "bold"), *([Text(escape_text(text))] if text else [])]
