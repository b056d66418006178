"""From a request to a plan: checked against its model, tokenized, and seeded. Only plans reach a pipeline."""

import re
import secrets
from array import array

from msgspec import Struct, msgpack
from msgspec.structs import replace

from ...comm.messages import SamplingParams
from ..errors import bad_request
from .bodies import ChatBody, CompletionBody, JobBody
from .json_schema import checked_schema
from .model import Model

MAX_SEQUENCES = 4096  # prompts times choices, in one job
MAX_SENT_TOKENS = 1 << 20  # over all of a job's prompts
MAX_PROMPT_TOKENS = 4_000_000  # over all of a job's sequences
MAX_NEW_TOKENS = 1 << 22  # over all of a job's sequences
MAX_LOGPROBS = 2_000_000  # in one reply, alternatives included
MAX_STOP_BYTES = 16384  # they travel with every sequence
_COMPLETION_TOKENS = 16  # OpenAI's default


class Prompt(Struct, frozen=True):
    # As a list, a token would take 40 bytes and not 4, and a large job far longer to load.
    ids: array  # type: ignore[type-arg]  # msgspec reads this at run time, when Python 3.11 takes no `array[int]`
    text: str | None = None  # as the user wrote it, if the reply has to show or count it


class Plan(Struct, frozen=True, kw_only=True):
    """It is stored, so a new field needs a default."""

    fingerprint: str
    prompts: list[Prompt]
    sampling: SamplingParams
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


def write_plan(plan: Plan) -> bytes:
    return msgpack.encode(plan, enc_hook=bytes)


def read_plan(stored: bytes) -> Plan:
    """Release 0.1.0 stored a prompt's ids as a list, which `array` takes as well as bytes."""
    return msgpack.decode(stored, type=Plan, dec_hook=lambda _, ids: array("I", ids))


def is_sampled(fingerprint: str) -> bool:
    """Whether release 0.1.0 stored it. Its fingerprints only sampled the weights, so they prove nothing."""
    return re.fullmatch("[0-9a-f]{32}", fingerprint) is not None


def make_plan(body: CompletionBody | ChatBody, model: Model) -> Plan:
    """The options are checked before the prompt, so that a client can try them with an empty one."""
    choices, max_tokens = _choices(body), body.token_limit
    if max_tokens is not None and body.min_tokens > max_tokens:
        raise bad_request("`min_tokens` is above `max_tokens`.", "min_tokens")
    if isinstance(body, ChatBody):
        if body.top_logprobs and not body.logprobs:
            raise bad_request("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        echo, logprobs, default = False, body.logprobs, model.metadata.context_limit
        sampling = _sampling(body, model, body.top_logprobs or 0, score_prompt=False)
        prompts = [_checked(model.encode_chat(body.messages), None, model, "messages")]
    else:
        if len(body.prompts) * choices > MAX_SEQUENCES:
            raise bad_request(f"Prompts times choices can be {MAX_SEQUENCES} at most. Send several requests.", "prompt")
        echo, logprobs, default = body.echo, body.logprobs is not None, _COMPLETION_TOKENS
        sampling = _sampling(body, model, body.logprobs or 0, score_prompt=echo and logprobs)
        prompts = _prompts(body, model, keep_text=echo or logprobs)
    plan = Plan(
        fingerprint=model.metadata.fingerprint,
        prompts=prompts,
        sampling=sampling,
        seeded=body.seed is not None,
        max_tokens=max(default, body.min_tokens) if max_tokens is None else max_tokens,
        up_to=max_tokens is None,
        choices=choices,
        kept=body.n,
        chat=isinstance(body, ChatBody),
        echo=echo,
        logprobs=logprobs,
    )
    _check_context(plan, model)
    return _sized(plan)


def _choices(body: JobBody) -> int:
    choices = body.best_of or body.n
    if choices < body.n:
        raise bad_request("`best_of` must be at least `n`.", "best_of")
    if choices > body.n and body.stream:
        raise bad_request("`best_of` above `n` cannot be streamed: the best are known only at the end.", "best_of")
    return choices


def _prompts(body: CompletionBody, model: Model, keep_text: bool) -> list[Prompt]:
    """Stops tokenizing as soon as the request is sure to be refused."""
    prompts, total = [], 0
    for given in body.prompts:
        ids, text = (model.encode(given), given) if isinstance(given, str) else (given, None)
        prompts.append(_checked(ids, text if keep_text else None, model, "prompt"))
        if len(ids) > model.metadata.context_limit:
            break  # `_check_context` names it
        if (total := total + len(ids)) > MAX_SENT_TOKENS:
            message = f"The prompts can have {MAX_SENT_TOKENS:,} tokens in all, at most. Send several requests."
            raise bad_request(message, "prompt")
    return prompts


def _checked(ids: list[int], text: str | None, model: Model, param: str) -> Prompt:
    if not ids:
        raise bad_request("A prompt is empty. The model needs at least one token to go on from.", param)
    model.check_ids(ids, param)
    return Prompt(array("I", ids), text)


def _check_context(plan: Plan, model: Model) -> None:
    if plan.room_needed > model.metadata.context_limit:
        raise bad_request(
            too_long(plan, f"the maximum context length of {model.name} is {model.metadata.context_limit} tokens"),
            "messages" if plan.chat else "prompt",
            "context_length_exceeded",
        )


def _sized(plan: Plan) -> Plan:
    """A few bytes can ask for a reply that no memory holds. A chat that names no length gets the longest allowed."""
    read = plan.prompt_tokens * plan.choices
    if read > MAX_PROMPT_TOKENS:
        raise bad_request(f"Prompt tokens times choices can be {MAX_PROMPT_TOKENS:,} at most. Send several requests.")
    wanted = max(1, plan.sampling.min_tokens) if plan.chat and plan.up_to else plan.max_tokens
    longest = MAX_NEW_TOKENS // plan.sequences
    if wanted > longest:
        message = f"`max_tokens` times prompts times choices can be {MAX_NEW_TOKENS:,} at most. Send several requests."
        raise bad_request(message, "max_tokens")
    if plan.logprobs:
        longest = min(longest, (MAX_LOGPROBS // (plan.sampling.logprobs + 1) - read * plan.echo) // plan.sequences)
        if wanted > longest:
            raise bad_request(f"A reply can hold {MAX_LOGPROBS:,} logprobs at most. Send several requests.", "logprobs")
    return replace(plan, max_tokens=min(plan.max_tokens, longest))


def too_long(plan: Plan, limit: str) -> str:
    longest = max(len(prompt.ids) for prompt in plan.prompts)
    return (
        f"A prompt of {longest} tokens and {plan.room_needed - longest} new ones make {plan.room_needed}, "
        f"but {limit}. Shorten the prompt or lower `max_tokens`."
    )


def _sampling(body: JobBody, model: Model, alternatives: int, score_prompt: bool) -> SamplingParams:
    try:
        bias = {int(token): value for token, value in body.logit_bias.items()}
    except ValueError:
        raise bad_request("The keys of `logit_bias` must be token ids.", "logit_bias") from None
    model.check_ids(list(bias), "logit_bias")
    model.check_ids(body.stop_token_ids, "stop_token_ids")
    stops = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop) if stop]
    if len("".join(stops).encode()) > MAX_STOP_BYTES:
        raise bad_request(f"The `stop` strings can be {MAX_STOP_BYTES} bytes in all, at most.", "stop")
    return SamplingParams(
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        temperature=body.temperature if body.do_sample else 0.0,
        top_k=max(body.top_k, 0),
        top_p=body.top_p,
        min_p=body.min_p,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=bias,
        min_tokens=body.min_tokens,
        stop=stops,
        stop_ids=sorted({*body.stop_token_ids, *([] if body.ignore_eos else model.metadata.eos_ids)}),
        json_schema=checked_schema(body.response_format),
        logprobs=min(alternatives, model.metadata.vocab_size),
        score_prompt=score_prompt,
        stream=body.stream,
    )
