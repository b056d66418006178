from pathlib import Path
from typing import Annotated

import typer

from ..comm.http import DEFAULT_URL
from .console import CommandError
from .options import AsJson, Coordinator, option


def submit(
    prompt: Annotated[str | None, typer.Argument(help="The text to go on from.", show_default=False)] = None,
    coordinator: Coordinator = DEFAULT_URL,
    model: Annotated[str | None, option("model", "The model's name, if there are several.", metavar="NAME")] = None,
    chat: Annotated[bool, option("chat", "Send each prompt as a user's chat message.")] = False,
    max_tokens: Annotated[
        int | None, option("max-tokens", "The most tokens to generate: 16, or no limit with --chat.", min=0)
    ] = None,
    temperature: Annotated[
        float | None, option("temperature", "0 takes the likeliest token; 1 by default.", min=0, max=2)
    ] = None,
    seed: Annotated[int | None, option("seed", "Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, option("stop", "End the answer before this text. May be repeated.")] = None,
    logprobs: Annotated[
        int | None, option("logprobs", "Give each token's logprob, and so many alternatives.", min=0, max=20)
    ] = None,
    echo: Annotated[bool, option("echo", "Put the prompt ahead of the answer.")] = False,
    no_wait: Annotated[bool, option("no-wait", "Print the job's id and leave it to run.")] = False,
    output: Annotated[Path | None, option("output", "Write to this file.", metavar="FILE")] = None,
    overwrite: Annotated[bool, option("overwrite", "Let --output replace a file that holds something else.")] = False,
    as_json: AsJson = False,
) -> None:
    """Submit a prompt and print the answer. Ctrl-C cancels the job."""
    from ..client.request import Options, make_request
    from ..client.routes import Routes
    from .one_job import answer_one, start_one
    from .plain import note

    if prompt is None:
        raise CommandError("Give a PROMPT.")
    if echo and chat:
        raise CommandError("--echo is for plain prompts, and does not go with --chat.")
    options = Options(
        model=model,
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
        stop=stop or None,
        logprobs=logprobs,
        echo=echo or None,
    )
    routes = Routes(coordinator, on_outage=lambda error: note(f"{error} Trying again."))
    request = make_request([{"role": "user", "content": prompt}] if chat else prompt, options)
    if no_wait:
        start_one(routes, request, as_json)
    else:
        answer_one(routes, request, as_json, output, overwrite)
