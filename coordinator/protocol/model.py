"""A model as the coordinator knows it: a card, and the tokenizer in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import takewhile

from tokenizers import Tokenizer

from ...comm.messages import ModelMetadata
from ..errors import bad_request
from .bodies import Message
from .chat_template import MAX_STEPS, ChatTemplate, TooManyStepsError
from .control_tokens import ChatEncoder, strings_in
from .decoding import Decoding, clean_up_spaces
from .tokenizer import TooManyTokensError, UnbrokenTextError, WindowedTokenizer

MAX_CHAT_CHARACTERS = 2_000_000  # unless the context needs more; a chat is copied several times before it is tokenized
LONG_TOKEN = 6  # characters, more than a token of prose or code has on average


class Model:
    """Never changes, so any thread may use it."""

    def __init__(self, name: str, metadata: ModelMetadata, created: float) -> None:
        self.name = name
        self.metadata = metadata
        self.created = created
        self._longest_chat = max(MAX_CHAT_CHARACTERS, LONG_TOKEN * metadata.context_limit)
        self.split = lru_cache(maxsize=4)(self._split)  # each of a prompt's choices asks
        tokenizer = Tokenizer.from_str(metadata.tokenizer_json)
        # What the post-processor puts around a text, such as a BOS, is added here, around all of its windows.
        trial = tokenizer.encode("a")
        self._before: list[int] = trial.ids[: len(list(takewhile(bool, trial.special_tokens_mask)))]
        self._after: list[int] = trial.ids[len(trial) - sum(trial.special_tokens_mask) + len(self._before) :]
        tokenizer.post_processor = None
        self._reader = WindowedTokenizer(tokenizer, max(map(len, metadata.token_bytes)))
        self.decoding = Decoding(metadata, tokenizer)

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

    def encode_chat(self, messages: list[Message]) -> list[int]:
        """The template writes the BOS, if the model wants one."""
        turns = [{"role": one.role, "content": one.text} | ({"name": one.name} if one.name else {}) for one in messages]
        if sum(map(len, strings_in(turns))) > self._longest_chat:
            message = f"`messages` can hold {self._longest_chat:,} characters at most. Shorten the chat."
            raise bad_request(message, "messages", "context_length_exceeded")
        with self._refusing("messages"):
            return self._chat_encoder.encode(self._template.deliverable(turns), self.metadata.context_limit)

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
    def _template(self) -> ChatTemplate:
        metadata = self.metadata
        if metadata.chat_template is None:
            raise bad_request(f"{self.name} has no chat template. Send it a `prompt` at /v1/completions.", "messages")
        return ChatTemplate(metadata.chat_template, metadata.special_tokens, 2 * self._longest_chat)

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self.metadata, self._template, self._reader, self._ints)

    def _start_before(self, first: list[int]) -> list[int]:
        """The BOS that the tokenizer adds, unless the text begins with one."""
        return [] if self._before == first else self._before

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
        except TooManyStepsError:
            message = f"The chat template of {self.name} needs more than {MAX_STEPS:,} steps for these messages."
            raise bad_request(f"{message} Send fewer.", param) from None
        except UnbrokenTextError:
            message = f"`{param}` holds a stretch of over 100 KB in which the tokenizer of {self.name} makes no break."
            raise bad_request(f"{message} Shorten it.", param) from None
