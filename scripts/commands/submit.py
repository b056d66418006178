import os
from pathlib import Path
from typing import Annotated

import typer

from ...comm.http import DEFAULT_URL
from ..console import CommandError
from ..flags.options import AsJson, Coordinator, ModelName, Seed, Temperature, option
from ..flags.secrets import ApiKeyFile, CaFile, read_api_key


def submit(
    prompt: Annotated[str | None, typer.Argument(help="The text to go on from.", show_default=False)] = None,
    file: Annotated[Path | None, option("file", "A .txt, .jsonl or .csv file of prompts.", metavar="FILE")] = None,
    column: Annotated[
        str | None, option("column", "The column or field of --file that holds the prompts.", metavar="NAME")
    ] = None,
    coordinator: Coordinator = DEFAULT_URL,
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
    from ...client.routes import Routes
    from ..display.plain import note
    from ..submitting.one_job import answer_one, start_one
    from ..submitting.rows import Sheet, prompt_row

    if (prompt is None) == (file is None):
        raise CommandError("Give either a PROMPT or --file.")
    if echo and chat:
        raise CommandError("--echo is for plain prompts, and does not go with --chat.")
    if no_wait and (file or output):
        raise CommandError("--no-wait is for one PROMPT, and does not go with --file or --output.")
    output = None if output is None or output == Path("-") else _checked(output, file)
    given: dict[str, object]
    given = {"model": model, "max_tokens": max_tokens, "temperature": temperature, "seed": seed, "logprobs": logprobs}
    given |= {"stop": stop or None, "echo": echo or None}
    options = {name: value for name, value in given.items() if value is not None}
    api_key = read_api_key(api_key_file)
    routes = Routes(
        coordinator, on_outage=lambda error: note(f"{error} Trying again."), api_key=api_key, ca_file=ca_file
    )

    if prompt is not None and (output is None or output.suffix.lower() not in (".csv", ".jsonl")):
        from ...client.request import make_request

        request = make_request([{"role": "user", "content": prompt}] if chat else prompt, options)
        if no_wait:
            start_one(routes, request, as_json)
        else:
            answer_one(routes, request, as_json, output, overwrite)
        return

    from ..submitting.many_jobs import ManyJobs
    from ..submitting.read_prompts import read_prompts

    sheet = read_prompts(file, column) if file else Sheet([prompt_row(None, prompt or "")])
    for remark in sheet.remarks:
        note(remark)
    ManyJobs(routes, sheet, options, chat, output, as_json).run(overwrite)


def _checked(output: Path, file: Path | None) -> Path:
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise CommandError(f"Cannot write {output}. Give --output a file in a folder that you can write to.")
    if file is not None and file.exists() and output.exists() and output.samefile(file):
        raise CommandError(f"--output would overwrite the prompts in {file}. Choose another file.")
    return output
