"""Tokenizes a chat so that only its template can write control tokens.

The chat is rendered twice: as it is, and masked, with a placeholder for each character of the input that could start or
end a control token. A control token that covers a placeholder came from the input. The text around it, up to the
template's own tokens, is tokenized again by a tokenizer that has no control tokens.
"""

import re
import secrets
import string
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from tokenizers import AddedToken, Tokenizer

from ...comm.messages import ModelMetadata
from ..errors import ApiError, bad_request
from .chat_template import ChatTemplate, Turn
from .tokenizer import TooManyTokensError, WindowedTokenizer

_BLANK = string.whitespace + "\N{LOWER ONE EIGHTH BLOCK}"  # with SentencePiece's space
_SHORT = 256  # characters, in a string that may be a control token's middle or that a template may look for
_SLICE = 1 << 16  # characters handled in one call, which holds the GIL
_MAX_ALPHABET = 100_000  # different characters in a chat; enough of Unicode's are left to be placeholders
_REASONING = re.compile("think|thought|reason", re.IGNORECASE)  # in the marks around a model's reasoning
# Tokenizers often leave these unmarked as special, such as Qwen's <|fim_prefix|> and <tool_call>.
_MARKUP = re.compile(r"<[|\uff5c].+[|\uff5c]>|</?\w*(think|tool)\w*>")
_TRIAL_CHATS = (("user",), ("user", "assistant", "user"), ("system", "user"), ("developer", "user"), ("user", "tool"))
# Of tools and calls. Templates and `render` branch on these words, which may also be the middle of a control token.
_FIELDS = frozenset({"type", "function", "id", "name", "description", "parameters", "properties", "arguments"})
_TYPES = ("function", "object", "array", "string", "number", "integer", "boolean", "null")

Render = Callable[[list[Turn], Mapping[str, Any], Mapping[str, str]], str]  # as `ChatTemplate.render`


class ChatEncoder:
    """Never changes, so any thread may use it."""

    def __init__(
        self, metadata: ModelMetadata, template: ChatTemplate, reader: WindowedTokenizer, ints: list[int]
    ) -> None:
        self._template = template
        self._reader = reader
        self._ints = ints
        self._tokenizer = tokenizer = reader.tokenizer
        added = tokenizer.get_added_tokens_decoder()
        special = {*metadata.special_ids, *(id for id, token in added.items() if token.special)}
        self._controls = _control_tokens(added, special, template)
        spellings = {content.strip(_BLANK) for content in self._controls.values()}
        self._edges = {edge.casefold() for spelling in spellings for edge in (spelling[0], spelling[-1])}
        self._spellings = "\0".join(map(self._normalize, spellings))
        self._own_characters = set(template.source).union(*metadata.special_tokens.values())
        # These are never masked: the template looks for them, or a model writes them in its replies.
        self._sought = [text for text in template.constants if self._has_edge(text) and _is_inert(text, spellings)]
        self._reasoning = [text for id, text in self._controls.items() if id not in special and _REASONING.search(text)]
        self._unknown: set[int] = set()
        with suppress(Exception):  # which is what a model with no such token raises
            self._unknown = {token.id for token in tokenizer.model.tokenize("\U0010fffd")} & self._controls.keys()

        plain = Tokenizer(tokenizer.model)  # shared, not copied
        plain.normalizer, plain.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        self._opener = secrets.token_hex(16)  # takes the place of the control token before a text
        ordinary = {id: token for id, token in added.items() if id not in self._controls}
        plain.add_tokens([*ordinary.values(), AddedToken(self._opener, normalized=False)])
        self._plain = WindowedTokenizer(plain, reader.longest_token)
        self._true_ids = {plain.token_to_id(token.content): id for id, token in ordinary.items()}
        self._opener_id = plain.token_to_id(self._opener)

    def encode(
        self, turns: list[Turn], limit: int, variables: Mapping[str, Any] = {}, render: Render | None = None
    ) -> list[int]:
        """Every string in `turns` and `variables`, at any depth, is input, but for roles and other fixed words.

        What `render` adds to them on their way to the template counts as the template's own.
        """
        render = render or self._template.render
        text = render(turns, variables, {})
        ids, controls = self._read(text, limit)
        mask = self._mask(turns, variables)
        masked_turns = [self._masked_turn(turn, mask) for turn in turns]
        masked_variables = {name: self._masked_variable(value, mask) for name, value in variables.items()}
        if not mask.originals:
            return ids
        masked = render(masked_turns, masked_variables, mask.originals)
        del masked_turns, masked_variables
        if mask.is_masked(masked, text):
            return self._as_text(text, masked, ids, controls, limit)
        # The template has told a placeholder from its original. That does no harm if it wrote the same control tokens.
        text = mask.reveal(masked)
        safe_ids, safe_controls = self._read(text, limit)
        own = [safe_ids[index] for index, start, end in _triples(safe_controls) if text[start:end] == masked[start:end]]
        if own == [ids[index] for index, _, _ in _triples(controls)]:
            return ids
        return self._as_text(text, masked, safe_ids, safe_controls, limit)

    def _mask(self, turns: list[Turn], variables: Mapping[str, Any]) -> "_Mask":
        alphabet: set[str] = set()
        for text in strings_in([turns, variables]):
            for piece in _slices(text):
                alphabet.update(piece)
                if len(alphabet) > _MAX_ALPHABET:
                    raise bad_request(f"A chat can hold {_MAX_ALPHABET:,} different characters at most.", "messages")
        return _Mask(filter(self._has_edge, alphabet), taken=alphabet | self._own_characters)

    def _masked_turn(self, turn: Turn, mask: "_Mask") -> Turn:
        def masked(key: str, value: Any) -> Any:
            kept = self._reasoning if (turn["role"], key) == ("assistant", "content") else ()
            return self._each_string(value, lambda text: self._masked(text, mask, kept))

        return {key: value if key == "role" else masked(key, value) for key, value in turn.items()}

    def _masked_variable(self, value: Any, mask: "_Mask") -> Any:
        """A word that the template itself has, such as the name of a mode, only picks one of its branches."""
        if isinstance(value, str) and value.isalnum() and value in self._template.constants:
            return value
        return self._each_string(value, lambda text: self._masked(text, mask))

    def _masked(self, text: str, mask: "_Mask", kept: Iterable[str] = ()) -> str:
        masked = mask.hide(text)
        if masked != text:
            for each in (*self._sought, *kept):
                if each in text:
                    masked = masked.replace(mask.hide(each), each)
        elif len(text) <= _SHORT and (core := self._normalize(text)) and core in self._spellings:
            # A template may write both ends of a control token around it.
            at = len(text) - len(text.lstrip())
            masked = text[:at] + mask.placeholder(text[at]) + text[at + 1 :]
        return masked

    def _each_string(self, value: Any, change: Callable[[str], str]) -> Any:
        if isinstance(value, str):
            return change(value)
        if isinstance(value, list | tuple):
            return [self._each_string(item, change) for item in value]
        if isinstance(value, Mapping):
            return {
                key if self._is_field(key) else change(key): (
                    item if key == "type" and item in _TYPES else self._each_string(item, change)
                )
                for key, item in value.items()
            }
        return value

    def _is_field(self, key: str) -> bool:
        """Some templates write a schema's other keys as tags, such as `<default>`."""
        is_read = key.isidentifier() and self._template.reads(key)
        return key in _FIELDS or (is_read and f"<{key.casefold()}>" not in self._spellings)

    def _has_edge(self, text: str) -> bool:
        return not self._edges.isdisjoint(text.casefold() + self._normalize(text))

    def _normalize(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return str(normalizer.normalize_str(text) if normalizer else text).strip(_BLANK).casefold()

    def _is_control(self, id: int, source: str) -> bool:
        """The token for unknown characters is ordinary text, unless its name was written."""
        return id not in self._unknown or self._normalize(self._controls[id]) in self._normalize(source[:_SLICE])

    def _read(self, text: str, limit: int) -> tuple[list[int], "array[int]"]:
        """The ids, and for each control token among them three numbers: its index, and its span in the text."""
        ids: list[int] = []
        controls = array("i")
        for run in self._reader.runs(text, limit):
            for index in [index for index, id in enumerate(run.ids) if id in self._controls]:
                start, end = run.span(index)
                if self._is_control(run.ids[index], text[start:end]):
                    controls.extend((len(ids) + index, start, end))
            ids += map(self._ints.__getitem__, run.ids)
        return ids, controls

    def _as_text(self, text: str, masked: str, ids: list[int], controls: "array[int]", limit: int) -> list[int]:
        """`ids`, with the input's control tokens spelled out."""
        result: list[int] = []
        first = position = 0  # the token and the character after the template's last control token
        forged = False
        for index, start, end in _triples(controls + array("i", (len(ids), len(text), len(text)))):
            if text[start:end] != masked[start:end]:
                forged = True
                continue
            if forged:
                for id in self._plain_ids(text[position:start], first > 0, limit):
                    if len(result) > limit:
                        raise TooManyTokensError
                    result.append(id)
            else:
                result += ids[first:index]
            result += ids[index : index + 1]
            first, position, forged = index + 1, end, False
        return result

    def _plain_ids(self, text: str, after_token: bool, limit: int) -> Iterator[int]:
        text = self._opener * after_token + text
        for run in self._plain.runs(text, limit + after_token):
            for index, plain_id in enumerate(run.ids):
                if plain_id == self._opener_id:
                    continue
                id = self._true_ids.get(plain_id, plain_id)
                if id not in self._controls or not self._is_control(id, source := text[slice(*run.span(index))]):
                    yield self._ints[id]
                else:  # one token stands for a whole run of unknown pieces
                    yield from self._spelled(source.strip() if id in self._unknown else self._controls[id])

    def _spelled(self, piece: str) -> Iterator[int]:
        """A token for each character, where the BPE or Unigram model itself has made a control token of plain text."""
        model = self._tokenizer.model
        for character in piece:
            ids = [token.id for token in model.tokenize(character)]
            if any(id in self._controls and id not in self._unknown for id in ids):
                ids = [model.token_to_id(f"<0x{byte:02X}>") for byte in character.encode()]
            if None in ids:
                message = f"A message holds {character!r}, which this model reads only as a control token."
                raise bad_request(message, "messages")
            yield from ids


class _Mask:
    """Replaces characters one for one, by characters that are in neither the input nor the template."""

    def __init__(self, edges: Iterable[str], taken: set[str]) -> None:
        self.originals: dict[str, str] = {}
        self._placeholders: dict[str, str] = {}
        self._revealing: dict[int, str] = {}
        # Printable and without case, so that `repr` and `upper` leave them. The lowest keep a string narrow in memory.
        self._free = (
            character
            for character in map(chr, range(0xA1, sys.maxunicode + 1))
            if character.isprintable() and character.upper() == character.lower() and not character.isspace()
            if character not in taken
        )
        self._hiding = {ord(edge): self.placeholder(edge) for edge in edges}

    def placeholder(self, character: str) -> str:
        if character not in self._placeholders:
            self._placeholders[character] = free = next(self._free)
            self.originals[free] = self._revealing[ord(free)] = character
        return self._placeholders[character]

    def hide(self, text: str) -> str:
        return "".join(piece.translate(self._hiding) for piece in _slices(text)) if self._hiding else text

    def reveal(self, masked: str) -> str:
        return "".join(piece.translate(self._revealing) for piece in _slices(masked))

    def is_masked(self, masked: str, text: str) -> bool:
        """Whether the two differ only by placeholders."""
        pairs = zip(_slices(masked), _slices(text), strict=True)
        return len(masked) == len(text) and all(self.reveal(one) == other for one, other in pairs)


def strings_in(value: Any) -> Iterator[str]:
    """Keys too, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from strings_in(item)


def _control_tokens(added: dict[int, AddedToken], special: set[int], template: ChatTemplate) -> dict[int, str]:
    """The special tokens, and the added tokens that are markup or that the template writes, less words and spaces."""
    written = [*template.constants, *template.texts]
    for roles in _TRIAL_CHATS:  # some templates put a token together from a role's name
        with suppress(ApiError, TooManyTokensError):
            written.append(template.render([{"role": role, "content": "0"} for role in roles]))
    everything = "\0".join(written)

    def is_mark(text: str) -> bool:
        return not text.isalnum() and bool(text.strip(string.punctuation + _BLANK)) and text in everything

    return {
        id: token.content
        for id, token in added.items()
        if (text := token.content.strip(_BLANK)) and (id in special or _MARKUP.fullmatch(text) or is_mark(text))
    }


def _is_inert(text: str, spellings: set[str]) -> bool:
    """Whether no control token can start or end inside `text`, whatever stands around it."""
    if len(text) > _SHORT or any(spelling in text for spelling in spellings):
        return False
    joined = "\0" + "\0".join(spellings) + "\0"
    return not any(f"\0{text[at:]}" in joined or f"{text[: at + 1]}\0" in joined for at in range(len(text)))


def _triples(numbers: Iterable[int]) -> Iterator[tuple[int, int, int]]:
    each = iter(numbers)
    return zip(each, each, each, strict=True)


def _slices(text: str) -> Iterator[str]:
    return (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
