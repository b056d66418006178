"""A model as the coordinator knows it: its metadata, its tokenizer and its chat template."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import takewhile

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

from ...comm.messages import ModelMetadata, without_keys
from ..errors import ApiError, bad_request
from .bodies import ChatBody, ChatOptions, Message
from .chat_prompt import ChatPrompter
from .chat_template import MAX_OPERATIONS, ChatTemplate, TooManyOperationsError
from .tokenizer import TooManyTokensError, UnbrokenTextError, WindowedTokenizer

MAX_CHAT_CHARACTERS = 2_000_000  # unless the context needs more; a chat is copied several times before it is tokenized
LONG_TOKEN = 6  # characters, more than a token of prose or code has on average
MAX_TOKENIZED = 1 << 20  # in one count, unless the context has more. Evaluations tokenize whole documents
_PLAIN = ChatOptions()

# What `clean_up_tokenization_spaces` removes the spaces from, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# Byte-level vocabularies write a printable byte as itself, and the others as the characters from 256 up.
_ALPHABET = sorted(ByteLevel.alphabet())
_UNPRINTABLE = (byte for byte in range(256) if chr(byte) not in _ALPHABET)
_BYTE_OF = {character: ord(character) if ord(character) < 256 else next(_UNPRINTABLE) for character in _ALPHABET}


class RegisteredModel:
    """Never changes, so any thread may use it."""

    def __init__(self, key: str, metadata: ModelMetadata, created: float) -> None:
        self.key = key  # what workers call it. Only a requested model's differs from its name
        self.name = without_keys(key)
        self.metadata = metadata
        self.created = created
        self._longest_chat = max(MAX_CHAT_CHARACTERS, LONG_TOKEN * metadata.context_limit)
        self._split_once = lru_cache(maxsize=4)(lambda _, text: self._split(text))
        tokenizer = Tokenizer.from_str(metadata.tokenizer_json)
        # What the post-processor puts around a text, such as a BOS, is added here, around all of its windows.
        trial = tokenizer.encode("a")
        self._before: list[int] = trial.ids[: len(list(takewhile(bool, trial.special_tokens_mask)))]
        self._after: list[int] = trial.ids[len(trial) - sum(trial.special_tokens_mask) + len(self._before) :]
        tokenizer.post_processor = None
        self._reader = WindowedTokenizer(tokenizer, max(map(len, metadata.token_bytes)))
        self.decoding = Decoding(metadata, tokenizer)

    def serves_as(self, other: "RegisteredModel") -> bool:
        ours, theirs = self.metadata, other.metadata
        return (ours.fingerprint, ours.context_limit) == (theirs.fingerprint, theirs.context_limit)

    def encode(self, text: str, add_special_tokens: bool = True, limit: int | None = None) -> list[int]:
        """A long text is refused as soon as it has passed `limit` tokens, which by default is the context."""
        ids: list[int] = []
        with self._refusing("prompt", limit):
            for run in self._reader.runs(text, limit or self.metadata.context_limit):
                ids += map(self._ints.__getitem__, run.ids)
        if add_special_tokens:
            ids[:0] = self._start_before(ids[:1])
            ids += self._after
        return ids

    def encode_chat(
        self, messages: list[Message], options: ChatOptions = _PLAIN, limit: int | None = None
    ) -> list[int]:
        """The template writes the BOS, if the model wants one. `limit` is as for `encode`."""
        with self._refusing("messages", limit):
            limit = limit or self.metadata.context_limit
            return self.prompter(options).encode(messages, options, limit, self._longest_chat)

    def count_chat(self, body: ChatBody) -> int:
        """The tokens of a chat's prompt, even if they do not fit the context."""
        return len(self.encode_chat(body.messages, body, max(self.metadata.context_limit, MAX_TOKENIZED)))

    def prompter(self, options: ChatOptions) -> ChatPrompter:
        if not options.offers_tools:
            return self._plain_prompter
        if reason := self._tool_prompter.detection.reason:
            raise bad_request(f"{self.name} cannot call tools. {reason}", "tools", "unsupported_parameter")
        return self._tool_prompter

    @cached_property
    def tool_parser(self) -> str | None:
        """The name of the dialect in which it calls tools, if it can."""
        try:
            dialect = self._tool_prompter.detection.dialect
        except ApiError:  # it has no template that can be read
            return None
        return dialect.name if dialect else None

    @cached_property
    def reasoning_parser(self) -> str | None:
        """The name of the marks that set its reasoning apart, if it has any."""
        try:
            marks = self._plain_prompter.detection.reasoning
        except ApiError:
            return None
        return marks.name if marks else None

    def decode(self, ids: list[int]) -> str:
        # Unlike `decode`, the batch call releases the GIL.
        text: str = self._reader.tokenizer.decode_batch([ids], skip_special_tokens=False)[0]
        return clean_up_spaces(text.encode()).decode() if self.metadata.clean_up_spaces else text

    def check_ids(self, ids: list[int], param: str) -> None:
        size = self.metadata.vocab_size
        if ids and not (min(ids) >= 0 and max(ids) < size):
            wrong = next(token for token in ids if not 0 <= token < size)
            raise bad_request(f"`{param}` holds token id {wrong}, but {self.name} has only 0 to {size - 1}.", param)

    @cached_property
    def _ints(self) -> list[int]:
        """One object for each id. Lists that share them take 8 bytes a token, not 40."""
        tokenizer = self._reader.tokenizer
        size = max(self.metadata.vocab_size, max(tokenizer.get_added_tokens_decoder(), default=0) + 1)
        return list(range(max(size, tokenizer.get_vocab_size(with_added_tokens=False))))

    @cached_property
    def _tool_prompter(self) -> ChatPrompter:
        metadata = self.metadata
        return self._make_prompter(metadata.tool_template or metadata.chat_template, metadata.tool_parser)

    @cached_property
    def _plain_prompter(self) -> ChatPrompter:
        """A chat without tools may still have earlier calls, which are written in the model's dialect."""
        if self.metadata.tool_template is None:
            return self._tool_prompter
        return self._make_prompter(self.metadata.chat_template, self.tool_parser)

    def _make_prompter(self, source: str | None, dialect: str | None) -> ChatPrompter:
        if source is None:
            raise bad_request(f"{self.name} has no chat template. Send it a `prompt` at /v1/completions.", "messages")
        template = ChatTemplate(source, self.metadata.special_tokens, 2 * self._longest_chat)
        return ChatPrompter(template, self.metadata, self._reader, self._ints, dialect)

    def _start_before(self, first: list[int]) -> list[int]:
        """The BOS that the tokenizer adds, unless the text begins with one."""
        return [] if self._before == first else self._before

    def split(self, text: str) -> list[bytes]:
        """Each of a prompt's choices asks, with the same object. An equal text may be another user's, and is a miss."""
        return self._split_once(id(text), text)

    def _split(self, text: str) -> list[bytes]:
        """The bytes of `text` that each of its tokens stands for. They join to the text, exactly as it was written."""
        data = text.encode()
        pieces: list[bytes] = []
        first: list[int] = []
        at = 0
        known, known_bytes = 0, 0  # a position in the text, in characters and in bytes
        for run in self._reader.runs(text, len(data) + self.metadata.context_limit):
            first = first or run.ids[:1]
            for index, token in enumerate(run.ids):
                piece = self.metadata.token_bytes[token]
                if not data.startswith(piece, at):  # SentencePiece puts a space before a text
                    piece = piece.removeprefix(b" ")
                if not data.startswith(piece, at):  # the tokenizer has normalised the text
                    end = max(known, run.span(index)[1])
                    known, known_bytes = end, known_bytes + len(text[known:end].encode())
                    piece = data[at:known_bytes]
                pieces.append(piece)
                at += len(piece)
        pieces[:0] = [b""] * len(self._start_before(first))
        pieces += [b""] * len(self._after)
        pieces[-1] += data[at:]
        return pieces

    @contextmanager
    def _refusing(self, param: str, limit: int | None = None) -> Iterator[None]:
        try:
            yield
        except TooManyTokensError:
            if limit is not None:
                raise bad_request(f"`{param}` can have {limit:,} tokens at most. Send it in parts.", param) from None
            context = f"the maximum context length of {self.name} is {self.metadata.context_limit} tokens"
            message = f"A prompt has more than {self.metadata.context_limit} tokens, but {context}. Shorten the prompt."
            raise bad_request(message, param, "context_length_exceeded") from None
        except TooManyOperationsError:
            message = f"The chat template of {self.name} needs more than {MAX_OPERATIONS:,} steps for these messages."
            raise bad_request(f"{message} Send fewer.", param) from None
        except UnbrokenTextError:
            message = f"`{param}` holds a stretch of over 100 KB in which the tokenizer of {self.name} makes no break."
            raise bad_request(f"{message} Shorten it.", param) from None


def clean_up_spaces(data: bytes) -> bytes:
    for spaced in _SPACED:
        data = data.replace(spaced.encode(), spaced.strip().encode())
    return data


class Decoding:
    """Where a tokenizer's decoder departs from the metadata's table. Any thread may use it."""

    def __init__(self, metadata: ModelMetadata, tokenizer: Tokenizer) -> None:
        self._metadata = metadata
        self._tokenizer = tokenizer
        self._byte_level = self._decode("a", "Ġ") == "a "
        byte_ids = {id for byte in range(256) if (id := tokenizer.token_to_id(f"<0x{byte:02X}>")) is not None}
        self.byte_ids: set[int] = byte_ids if self._decode("<0x41>") == "A" else set()
        self._special = set(metadata.special_ids)
        unusual = (byte_ids | tokenizer.get_added_tokens_decoder().keys()) - self.byte_ids - self._special
        self._unusual = {id: self._later(tokenizer.id_to_token(id) or "") for id in unusual}

    def adds_nothing(self, id: int, trim: int) -> bool:
        return id in self._special or len(self._metadata.token_bytes[id]) <= trim

    def later(self, id: int) -> bytes:
        return self._unusual.get(id, self._metadata.token_bytes[id])

    def first(self, id: int) -> bytes:
        piece = self._tokenizer.id_to_token(id)
        if piece is None or self._byte_level or (id in self.byte_ids and not self.later(id).isascii()):
            return self.later(id)
        return self._decode(piece).encode()

    def _later(self, piece: str) -> bytes:
        if self._byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)  # which may be half a character
        return self._decode("a", piece)[1:].encode()

    def _decode(self, *pieces: str) -> str:
        decoder = self._tokenizer.decoder
        return str(decoder.decode(list(pieces))) if decoder else "".join(pieces)
