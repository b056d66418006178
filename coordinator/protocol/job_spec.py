"""From a request to a `JobSpec`: checked against its model, tokenized, and seeded. Only specs reach a pipeline."""

import re
import secrets
from array import array

from msgspec import Struct, field, msgpack, to_builtins
from msgspec.structs import replace

from ...comm.messages import SamplingParams
from ..dialects.grammar import with_start
from ..dialects.reply_format import ReplyFormat
from ..errors import bad_request
from .bodies import ChatBody, CompletionBody, JobBody
from .constraints import grammar, reply_format
from .model import RegisteredModel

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


class JobSpec(Struct, frozen=True, kw_only=True):
    """What a job is to generate. It is stored, so a new field needs a default."""

    fingerprint: str
    prompts: list[Prompt]
    sampling: SamplingParams
    seeded: bool  # by the user, so a prompt gets the same text wherever it stands in a list
    max_tokens: int
    open_ended: bool = field(name="up_to")  # `max_tokens` need not fit: a sequence may end at the context's end
    num_choices: int = field(name="choices")  # sampled for each prompt
    num_kept: int = field(name="kept")  # the best so many of them are returned
    chat: bool
    echo: bool
    logprobs: bool
    prompt_logprobs: int | None = None  # alternatives beside each prompt token, in vLLM's form
    top_logprobs: int | None = None  # alternatives to show in `logprobs`. With `prompt_logprobs`, tokens may have more
    return_token_ids: bool = False
    reply_format: ReplyFormat | None = None

    @property
    def num_sequences(self) -> int:
        return len(self.prompts) * self.num_choices

    @property
    def num_prompt_tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.prompts)

    @property
    def skip_special_tokens(self) -> bool:
        return self.sampling.skip_special_tokens

    @property
    def may_call(self) -> bool:
        return self.reply_format is not None and self.reply_format.dialect is not None

    @property
    def min_cache_tokens(self) -> int:
        """The KV cache that its longest sequence needs."""
        least = max(1, self.sampling.min_tokens) if self.open_ended else self.max_tokens
        return max(len(prompt.ids) for prompt in self.prompts) + least

    def prompt_of(self, sequence: int) -> Prompt:
        return self.prompts[sequence // self.num_choices]

    def num_scored(self, sequence: int) -> int:
        """How many of a sequence's delivered tokens are its prompt's."""
        return len(self.prompt_of(sequence).ids) if self.sampling.score_prompt else 0


def write_spec(spec: JobSpec) -> bytes:
    return msgpack.encode(spec, enc_hook=bytes)


def read_spec(stored: bytes) -> JobSpec:
    """Release 0.1.0 stored a prompt's ids as a list, which `array` takes as well as bytes."""
    return msgpack.decode(stored, type=JobSpec, dec_hook=lambda _, ids: array("I", ids))


def is_legacy_fingerprint(fingerprint: str) -> bool:
    """Whether release 0.1.0 stored it. That release only sampled the weights, so its fingerprints prove nothing."""
    return re.fullmatch("[0-9a-f]{32}", fingerprint) is not None


def make_spec(body: CompletionBody | ChatBody, model: RegisteredModel) -> JobSpec:
    """The options are checked before the prompt, so that a client can try them with an empty one."""
    if model.metadata.uses_recommended:
        recommended: dict[str, float] = to_builtins(model.metadata.recommended)
        if "do_sample" in body.model_fields_set and recommended.get("temperature") == 0:  # the request decides that
            del recommended["temperature"]
        body = body.model_copy(update={key: recommended[key] for key in recommended.keys() - body.model_fields_set})
    choices, max_tokens = _choices(body), body.token_limit
    if max_tokens is not None and body.min_tokens > max_tokens:
        raise bad_request("`min_tokens` is above `max_tokens`.", "min_tokens")
    rules = grammar(body, model)
    if isinstance(body, ChatBody):
        if body.top_logprobs and not body.logprobs:
            raise bad_request("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        echo, logprobs, default = False, body.logprobs, model.metadata.context_limit
        alternatives = body.top_logprobs or 0
        sampling = _sampling(body, model, alternatives, score_prompt=False)
        ids = model.encode_chat(body.messages, body)
        prompts, format = [_checked(ids, None, model, "messages")], reply_format(body, model, ids)
    else:
        if len(body.prompts) * choices > MAX_SEQUENCES:
            raise bad_request(f"Prompts times choices can be {MAX_SEQUENCES} at most. Send several requests.", "prompt")
        echo, logprobs, default = body.echo, body.logprobs is not None, _COMPLETION_TOKENS
        alternatives = body.logprobs or 0
        sampling = _sampling(body, model, alternatives, score_prompt=echo and logprobs)
        prompts, format = _prompts(body, model, keep_text=echo or logprobs), None
    spec = JobSpec(
        fingerprint=model.metadata.fingerprint,
        prompts=prompts,
        sampling=replace(sampling, json_schema=rules and with_start(rules, format)),
        seeded=body.seed is not None,
        max_tokens=max(default, body.min_tokens) if max_tokens is None else max_tokens,
        open_ended=max_tokens is None or (isinstance(body, ChatBody) and body.clamp_max_tokens),
        num_choices=choices,
        num_kept=body.n,
        chat=isinstance(body, ChatBody),
        echo=echo,
        logprobs=logprobs,
        prompt_logprobs=body.prompt_logprobs,
        top_logprobs=alternatives,
        reply_format=format,
        return_token_ids=body.return_token_ids,
    )
    _check_context(spec, model)
    return _sized(spec)


def _choices(body: JobBody) -> int:
    choices = body.best_of or body.n
    if choices < body.n:
        raise bad_request("`best_of` must be at least `n`.", "best_of")
    if choices > body.n and body.stream:
        raise bad_request("`best_of` above `n` cannot be streamed: the best are known only at the end.", "best_of")
    return choices


def _prompts(body: CompletionBody, model: RegisteredModel, keep_text: bool) -> list[Prompt]:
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


def _checked(ids: list[int], text: str | None, model: RegisteredModel, param: str) -> Prompt:
    if not ids:
        raise bad_request("A prompt is empty. The model needs at least one token to go on from.", param)
    model.check_ids(ids, param)
    return Prompt(array("I", ids), text)


def _check_context(spec: JobSpec, model: RegisteredModel) -> None:
    if spec.min_cache_tokens > model.metadata.context_limit:
        raise bad_request(
            too_long(spec, f"the maximum context length of {model.name} is {model.metadata.context_limit} tokens"),
            "messages" if spec.chat else "prompt",
            "context_length_exceeded",
        )


def _sized(spec: JobSpec) -> JobSpec:
    """A few bytes can ask for a reply that no memory holds. A chat that names no length gets the longest allowed."""
    read = spec.num_prompt_tokens * spec.num_choices
    if read > MAX_PROMPT_TOKENS:
        raise bad_request(f"Prompt tokens times choices can be {MAX_PROMPT_TOKENS:,} at most. Send several requests.")
    wanted = max(1, spec.sampling.min_tokens) if spec.chat and spec.open_ended else spec.max_tokens
    longest = MAX_NEW_TOKENS // spec.num_sequences
    if wanted > longest:
        message = f"`max_tokens` times prompts times choices can be {MAX_NEW_TOKENS:,} at most. Send several requests."
        raise bad_request(message, "max_tokens")
    if spec.logprobs or spec.prompt_logprobs is not None:
        # A job keeps as many alternatives for each token, whichever field asked for them.
        scored = read * ((spec.echo and spec.logprobs) + (spec.prompt_logprobs is not None))
        longest = min(longest, (MAX_LOGPROBS // (spec.sampling.logprobs + 1) - scored) // spec.num_sequences)
        if wanted > longest:
            param = "logprobs" if spec.prompt_logprobs is None else "prompt_logprobs"
            raise bad_request(f"A reply can hold {MAX_LOGPROBS:,} logprobs at most. Send several requests.", param)
    return replace(spec, max_tokens=min(spec.max_tokens, longest))


def too_long(spec: JobSpec, limit: str) -> str:
    longest = max(len(prompt.ids) for prompt in spec.prompts)
    return (
        f"A prompt of {longest} tokens and {spec.min_cache_tokens - longest} new ones make {spec.min_cache_tokens}, "
        f"but {limit}. Shorten the prompt or lower `max_tokens`."
    )


def _sampling(body: JobBody, model: RegisteredModel, alternatives: int, score_prompt: bool) -> SamplingParams:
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
        logprobs=min(max(alternatives, body.prompt_logprobs or 0), model.metadata.vocab_size),
        score_prompt=score_prompt or body.prompt_logprobs is not None,
        rank_prompt=body.prompt_logprobs is not None,
        stream=body.stream,
        skip_special_tokens=body.skip_special_tokens,
    )
