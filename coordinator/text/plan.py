"""From a request to a plan: checked against its model, tokenized, and seeded. Only plans reach a pipeline."""

import secrets

from msgspec import Struct

from ...comm.messages import Sampling
from ..errors import bad_request
from .bodies import ChatBody, CompletionBody, JobBody
from .json_schema import checked_schema
from .model import Model

MAX_SEQUENCES = 4096  # prompts times choices, in one job
MAX_PROMPT_TOKENS = 4_000_000  # over all of a job's sequences
MAX_LOGPROBS = 2_000_000  # in one reply, alternatives included
MAX_STOP_BYTES = 16384  # the last stage looks for every stop after every token
MAX_LISTED_IDS = 4096  # in `logit_bias` or `stop_token_ids`, which travel with every sequence
_COMPLETION_TOKENS = 16  # OpenAI's default


class Prompt(Struct, frozen=True):
    ids: list[int]
    text: str | None = None  # as the user wrote it, if the reply has to show or count it


class Plan(Struct, frozen=True, kw_only=True):
    """It is stored, so a new field needs a default."""

    fingerprint: str
    prompts: list[Prompt]
    sampling: Sampling
    seeded: bool  # by the user, so a prompt gets the same text wherever it stands in a list
    max_tokens: int
    up_to: bool  # the user set no `max_tokens`, so a sequence gets what there is room for
    choices: int  # sampled for each prompt
    kept: int  # the best so many of them are returned
    chat: bool
    echo: bool
    logprobs: bool

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.choices

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.prompts)

    @property
    def room_needed(self) -> int:
        """The tokens that its longest sequence must be able to hold."""
        least = max(1, self.sampling.min_tokens) if self.up_to else self.max_tokens
        return max(len(prompt.ids) for prompt in self.prompts) + least

    def prompt_of(self, sequence: int) -> Prompt:
        return self.prompts[sequence // self.choices]

    def scored(self, sequence: int) -> int:
        """How many of a sequence's delivered tokens are its prompt's."""
        return len(self.prompt_of(sequence).ids) if self.sampling.score_prompt else 0


def make_plan(body: CompletionBody | ChatBody, model: Model) -> Plan:
    choices = _choices(body)
    if isinstance(body, ChatBody):
        if body.top_logprobs and not body.logprobs:
            raise bad_request("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        prompts = [Prompt(model.encode_chat(body.messages))]
        echo, logprobs, alternatives, default = False, body.logprobs, body.top_logprobs, model.card.context_limit
    else:
        if len(body.prompts) * choices > MAX_SEQUENCES:
            raise bad_request(f"Prompts times choices can be {MAX_SEQUENCES} at most. Send several requests.", "prompt")
        echo, logprobs, alternatives, default = body.echo, body.logprobs is not None, body.logprobs, _COMPLETION_TOKENS
        prompts = [_prompt(prompt, model, keep_text=echo or logprobs) for prompt in body.prompts]
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    if max_tokens is not None and body.min_tokens > max_tokens:
        raise bad_request("`min_tokens` is above `max_tokens`.", "min_tokens")
    plan = Plan(
        fingerprint=model.card.fingerprint,
        prompts=prompts,
        sampling=_sampling(body, model, alternatives or 0, score_prompt=echo and logprobs),
        seeded=body.seed is not None,
        max_tokens=max(default, body.min_tokens) if max_tokens is None else max_tokens,
        up_to=max_tokens is None,
        choices=choices,
        kept=body.n,
        chat=isinstance(body, ChatBody),
        echo=echo,
        logprobs=logprobs,
    )
    _check_prompts(plan, model)
    _check_size(plan)
    return plan


def _choices(body: JobBody) -> int:
    choices = body.best_of or body.n
    if choices < body.n:
        raise bad_request("`best_of` must be at least `n`.", "best_of")
    if choices > body.n and body.stream:
        raise bad_request("`best_of` above `n` cannot be streamed: the best are known only at the end.", "best_of")
    return choices


def _prompt(prompt: str | list[int], model: Model, keep_text: bool) -> Prompt:
    return Prompt(model.encode(prompt), prompt if keep_text else None) if isinstance(prompt, str) else Prompt(prompt)


def _check_prompts(plan: Plan, model: Model) -> None:
    param = "messages" if plan.chat else "prompt"
    for prompt in plan.prompts:
        if not prompt.ids:
            raise bad_request("A prompt is empty. The model needs at least one token to go on from.", param)
        model.check_ids(prompt.ids, param)
    if plan.room_needed > model.card.context_limit:
        raise bad_request(
            too_long(plan, f"the maximum context length of {model.name} is {model.card.context_limit} tokens"),
            param,
            "context_length_exceeded",
        )


def _check_size(plan: Plan) -> None:
    """A few bytes can ask for a reply that no memory holds."""
    read = plan.prompt_tokens * plan.choices
    if read > MAX_PROMPT_TOKENS:
        raise bad_request(f"Prompt tokens times choices can be {MAX_PROMPT_TOKENS:,} at most. Send several requests.")
    new = 0 if plan.up_to else plan.max_tokens * plan.sequences
    if plan.logprobs and (read * plan.echo + new) * (plan.sampling.logprobs + 1) > MAX_LOGPROBS:
        raise bad_request(f"A reply can hold {MAX_LOGPROBS:,} logprobs at most. Send several requests.", "logprobs")


def too_long(plan: Plan, limit: str) -> str:
    longest = max(len(prompt.ids) for prompt in plan.prompts)
    return (
        f"A prompt of {longest} tokens and {plan.room_needed - longest} new ones make {plan.room_needed}, "
        f"but {limit}. Shorten the prompt or lower `max_tokens`."
    )


def _sampling(body: JobBody, model: Model, alternatives: int, score_prompt: bool) -> Sampling:
    try:
        bias = {int(token): value for token, value in body.logit_bias.items()}
    except ValueError:
        raise bad_request("The keys of `logit_bias` must be token ids.", "logit_bias") from None
    for param, ids in (("logit_bias", list(bias)), ("stop_token_ids", body.stop_token_ids)):
        model.check_ids(ids, param)
        if len(ids) > MAX_LISTED_IDS:
            raise bad_request(f"`{param}` can name {MAX_LISTED_IDS} tokens at most.", param)
    stops = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop) if stop]
    if len("".join(stops).encode()) > MAX_STOP_BYTES:
        raise bad_request(f"The `stop` strings can be {MAX_STOP_BYTES} bytes in all, at most.", "stop")
    return Sampling(
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        temperature=body.temperature,
        top_k=max(body.top_k, 0),
        top_p=body.top_p,
        min_p=body.min_p,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=bias,
        min_tokens=body.min_tokens,
        stop=stops,
        stop_ids=sorted({*body.stop_token_ids, *([] if body.ignore_eos else model.card.eos_ids)}),
        json_schema=checked_schema(body.response_format),
        logprobs=min(alternatives, model.card.vocab_size),
        score_prompt=score_prompt,
        stream=body.stream,
    )
