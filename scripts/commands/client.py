"""The commands that are clients of a running coordinator: submit, chat, status, cancel, drain and stop."""

import json
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...comm.http import Refused
from ..console import CommandError, escape_line, note
from ..flags.chat import ReasoningEffort, Thinking, ToolsFile, read_tools, switched_effort
from ..flags.options import ApiKeyFile, AsJson, CaFile, Coordinator, LocalState, option, read_api_key

if TYPE_CHECKING:
    from ...client.routes import Routes

_CANCELLED_AT_ONCE = 200
_DRAIN_POLL_SECONDS = 0.25
_NEEDS_CHAT = "--tools, --thinking and --reasoning-effort are for a chat. Add --chat."

ModelName = Annotated[str | None, option("model", "The model's name, if there are several.", metavar="NAME")]
Temperature = Annotated[float | None, option("temperature", "0 takes the likeliest token.", min=0, max=2)]
Seed = Annotated[int | None, option("seed", "Makes sampling repeatable.")]


def submit(
    prompt: Annotated[str | None, typer.Argument(help="The text to go on from.", show_default=False)] = None,
    file: Annotated[Path | None, option("file", "A .txt, .jsonl or .csv file of prompts.", metavar="FILE")] = None,
    column: Annotated[
        str | None, option("column", "The column or field of --file that holds the prompts.", metavar="NAME")
    ] = None,
    coordinator: Coordinator = None,
    state: LocalState = None,
    model: ModelName = None,
    chat: Annotated[bool, option("chat", "Send each prompt as a user's chat message.")] = False,
    max_tokens: Annotated[
        int | None, option("max-tokens", "The most tokens to generate: 16, or no limit with --chat.", min=0)
    ] = None,
    temperature: Temperature = None,
    seed: Seed = None,
    stop: Annotated[
        list[str] | None, option("stop", "End the answer before this text. May be repeated.", metavar="TEXT")
    ] = None,
    logprobs: Annotated[
        int | None, option("logprobs", "Give each token's logprob, and so many alternatives.", min=0, max=20)
    ] = None,
    echo: Annotated[bool, option("echo", "Put the prompt ahead of the answer.")] = False,
    tools: ToolsFile = None,
    thinking: Thinking = None,
    reasoning_effort: ReasoningEffort = None,
    no_wait: Annotated[bool, option("no-wait", "Print the job's id and leave it to run.")] = False,
    output: Annotated[Path | None, option("output", "Write to this .jsonl, .csv or .txt file.", metavar="FILE")] = None,
    overwrite: Annotated[bool, option("overwrite", "Let --output replace a file that holds something else.")] = False,
    as_json: AsJson = False,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Submit a prompt, or a file of them, and wait for the answers.

    Ctrl-C cancels the jobs, except with --file and --output: then they keep running, and the same command goes on
    from where it stopped.
    """
    from ...client.request import make_request
    from ...client.routes import Routes
    from ..submitting.one_job import answer_one, start_one

    if (prompt is None) == (file is None):
        raise CommandError("Give either a PROMPT or --file.")
    if echo and chat:
        raise CommandError("--echo is for plain prompts, and does not go with --chat.")
    for_chats = {"tools": tools and read_tools(tools), "reasoning_effort": switched_effort(thinking, reasoning_effort)}
    lacks_chat = not chat and any(for_chats.values())
    if lacks_chat and prompt is not None:
        raise CommandError(_NEEDS_CHAT)
    if no_wait and (file or output):
        raise CommandError("--no-wait is for one PROMPT, and does not go with --file or --output.")
    output = None if output is None or output == Path("-") else _checked(output, file)
    given = {"model": model, "max_tokens": max_tokens, "temperature": temperature, "seed": seed, "logprobs": logprobs}
    flags = {**given, "stop": stop or None, "echo": echo or None, **for_chats}
    options = {name: value for name, value in flags.items() if value is not None}
    api_key = read_api_key(api_key_file)
    routes = Routes(
        coordinator,
        on_outage=lambda error: note(f"{error} Trying again."),
        api_key=api_key,
        ca_file=ca_file,
        state=state,
    )

    if prompt is not None and (output is None or output.suffix.lower() not in (".csv", ".jsonl")):
        request = make_request([{"role": "user", "content": prompt}] if chat else prompt, options)
        if no_wait:
            start_one(routes, request, as_json)
        else:
            answer_one(routes, request, as_json, output, overwrite)
        return

    from ..submitting.many_jobs import ManyJobs
    from ..submitting.read_prompts import PromptFile, prompt_row, read_prompts

    prompts = read_prompts(file, column) if file else PromptFile([prompt_row(None, prompt or "")])
    if lacks_chat and any("prompt" in row.request and not row.batch_line for row in prompts.rows):
        raise CommandError(_NEEDS_CHAT)
    for notice in prompts.notices:
        note(notice)
    ManyJobs(routes, prompts, options, chat, output, as_json).run(overwrite)


def _checked(output: Path, file: Path | None) -> Path:
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise CommandError(f"Cannot write {output}. Give --output a file in a folder that you can write to.")
    if file is not None and file.exists() and output.exists() and output.samefile(file):
        raise CommandError(f"--output would overwrite the prompts in {file}. Choose another file.")
    return output


def chat(
    coordinator: Coordinator = None,
    state: LocalState = None,
    model: ModelName = None,
    system: Annotated[str | None, option("system", "A system prompt.", metavar="TEXT")] = None,
    max_tokens: Annotated[
        int | None, option("max-tokens", "The most tokens in a reply; by default as many as fit.", min=1)
    ] = None,
    temperature: Temperature = None,
    top_p: Annotated[float | None, option("top-p", "Sample from this much probability.", min=0, max=1)] = None,
    top_k: Annotated[int | None, option("top-k", "Sample from so many tokens; 0 for all.", min=0)] = None,
    min_p: Annotated[
        float | None, option("min-p", "Skip tokens below this share of the likeliest's probability.", min=0, max=1)
    ] = None,
    repetition_penalty: Annotated[
        float | None, option("repetition-penalty", "Above 1, discourages repeats.", min=0.01, max=100)
    ] = None,
    seed: Seed = None,
    tools: ToolsFile = None,
    thinking: Thinking = None,
    reasoning_effort: ReasoningEffort = None,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Talk to a model, with the sampling settings that it recommends unless you set others.

    Ctrl-C stops a reply, /new starts afresh, /think on and /think off switch reasoning, and Ctrl-D leaves. From a
    pipe, each line is one message. After a reply with tool calls, the next lines are their results.
    """
    from ...client.routes import Routes
    from ...client.validation import probe_options
    from ..chat import Conversation, choose_model, report_outage, run_chat

    routes = Routes(
        coordinator, on_outage=report_outage, api_key=read_api_key(api_key_file), ca_file=ca_file, state=state
    )
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "min_p": min_p, "seed": seed}
    for_chats = {"tools": tools and read_tools(tools), "reasoning_effort": reasoning_effort}
    flags = {**sampling, **for_chats, "repetition_penalty": repetition_penalty, "max_tokens": max_tokens}
    chosen = choose_model(routes, model)
    options = chosen["recommended_sampling"] | {name: value for name, value in flags.items() if value is not None}
    if any(for_chats.values()):  # or each message would be typed only to be refused
        probe_options(routes, options | {"model": chosen["id"]}, chosen["max_model_len"])
    run_chat(Conversation(routes, chosen["id"], system, options, thinking))


def status(
    job: Annotated[str | None, typer.Argument(help="A job's id, to see it in full.", show_default=False)] = None,
    coordinator: Coordinator = None,
    state: LocalState = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date, until Ctrl-C or JOB ends.")] = False,
    as_json: AsJson = False,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show the load, the pipelines and the jobs, or one job. A user sees the models and their own jobs."""

    from ...client.routes import OPERATOR_ONLY, Routes
    from ..display.cluster_report import ClusterReport
    from ..display.job_report import JobReport
    from ..display.tables import show
    from ..display.user_report import UserReport
    from ..display.watch import Report, watch_reports

    # No retries: --watch reports an outage instead of waiting silently.
    routes = Routes(coordinator, patience=0, api_key=read_api_key(api_key_file), ca_file=ca_file, state=state)

    def fetch() -> Report:
        if job is not None:
            return JobReport(routes.job(job))
        try:
            return ClusterReport.fetch(routes)
        except Refused as error:
            if error.code != OPERATOR_ONLY:
                raise
        return UserReport.fetch(routes)

    if watch:
        raise typer.Exit(watch_reports(fetch, as_json))
    if as_json:
        print(json.dumps(fetch().data, indent=2))
    else:
        show(fetch().view())


def cancel(
    job: Annotated[
        str | None, typer.Argument(help="A job's id, as `towline status` shows it.", show_default=False)
    ] = None,
    user: Annotated[
        str | None, typer.Option("--user", help="Cancel all of this user's jobs and batches.", metavar="NAME")
    ] = None,
    coordinator: Coordinator = None,
    state: LocalState = None,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Cancel a job. One that has already ended stays as it is."""
    from ...client.records import read_job
    from ...client.routes import Routes

    if (job is None) == (user is None) or user == "":
        raise CommandError("Give either a JOB or --user NAME.")
    routes = Routes(coordinator, api_key=read_api_key(api_key_file), ca_file=ca_file, state=state)
    if user is not None:
        num_batches, num_jobs = _cancel_batches(routes, user), _cancel_jobs(routes, user)
        batches, jobs = f"{num_batches} batch{'es' * (num_batches != 1)}", f"{num_jobs} job{'s' * (num_jobs != 1)}"
        print(f"Cancelled {batches} and {jobs} of {escape_line(user)}.")
        return
    found = read_job(routes.cancel(job or ""))
    print(f"{found.id} is cancelled." if found.status == "cancelled" else f"{found.id} had already {found.status}.")


def _cancel_batches(routes: "Routes", user: str) -> int:
    going = [batch["id"] for batch in routes.batches(user) if batch["status"] in ("validating", "in_progress")]
    for id in going:
        routes.cancel_batch(id)
    return len(going)


def _cancel_jobs(routes: "Routes", user: str) -> int:
    """Queued ones go first, or they would replace the running ones. A batch's jobs are not counted."""
    count = 0
    while jobs := (
        routes.jobs(_CANCELLED_AT_ONCE, "submitted", user=user)["data"]
        or routes.jobs(_CANCELLED_AT_ONCE, "running", user=user)["data"]
    ):
        count += sum(routes.cancel(job["id"])["status"] == "cancelled" and not job["batch"] for job in jobs)
    return count


def drain(
    worker: Annotated[str, typer.Argument(help="A worker's name, as `towline status` shows it.")],
    coordinator: Coordinator = None,
    state: LocalState = None,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Have a worker hand its work over and stop. This waits until it has."""
    from ...client.routes import Routes

    routes = Routes(coordinator, api_key=read_api_key(api_key_file), ca_file=ca_file, state=state)
    routes.drain(worker)
    print(f"Draining {escape_line(worker)}. It goes on if you stop waiting.", flush=True)
    try:
        while True:
            time.sleep(_DRAIN_POLL_SECONDS)
            routes.drain(worker)  # repeated, because a coordinator that restarts forgets it
    except Refused as error:
        if error.code != "worker_not_found":
            raise
    print(f"{escape_line(worker)} has left.")


def stop(
    coordinator: Coordinator = None, state: LocalState = None, api_key_file: ApiKeyFile = None, ca_file: CaFile = None
) -> None:
    """Stop every worker. The coordinator keeps unfinished jobs for the next ones."""
    from ...client.routes import Routes

    workers = Routes(coordinator, api_key=read_api_key(api_key_file), ca_file=ca_file, state=state).stop_workers()
    print(f"Told to stop: {escape_line(', '.join(workers))}" if workers else "There are no workers to stop.")
