"""Writes a reply's grammar in llguidance's Lark, from the records that the parser reads.

llguidance's lexer is greedy and never backs up. So free text and the mark that ends it are one terminal, up to the
mark's first special token, and the text may not spell the mark.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count

from msgspec import Struct

from .records import HARMONY_PREAMBLE, NO_REASONING, Dialect, ReasoningMarks
from .registry import bare_forms
from .reply_format import ReplyFormat

ANY = "/(?s:.*)/"
_SPACE = "/ |\\n{1,2}/?"  # what the parser drops after a mark. With more, a weak model can spend all its tokens on it
_START = "\nstart: from_start"
_NUMBERED = re.compile(r"\{index\}|\{number\}")
_HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")


class Vocabulary(Struct, frozen=True):
    """The tokens that llguidance matches only by id, and never as text."""

    marks: dict[str, int] = {}
    words: list[int] = []  # those that a reply shows, such as <table>


class Verbatim(str):
    """A user's text, which stays text even if it spells a mark."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def vocabulary_of(
    added: Mapping[int, str], special: Collection[int], dialect: Dialect | None, reasoning: ReasoningMarks | None
) -> Vocabulary:
    """`added` has the tokenizer's added tokens. llguidance takes one in angle brackets for special, as well."""
    fixed = "\0".join((*(dialect.marks if dialect else ()), *(reasoning.marks if reasoning else ())))
    by_id = {id: text for id, text in sorted(added.items()) if id in special or text[:1] + text[-1:] == "<>"}
    return Vocabulary(
        marks={text: id for id, text in by_id.items() if text in fixed},
        words=[id for id, text in by_id.items() if text not in fixed and id not in special],
    )


class Lark:
    """A grammar that is being written. Its methods return terms, which are the text of a rule's body."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokens = re.compile(f"({'|'.join(map(re.escape, sorted(vocabulary.marks, key=len)[::-1])) or '(?!)'})")
        self._numbers = count()
        self._names: dict[str, str] = {}  # by body
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def name(self, prefix: str = "rule") -> str:
        """A prefix in capitals makes a terminal."""
        return f"{prefix}_{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, prefix: str = "rule") -> str:
        if (key := prefix + body) not in self._names:
            self._names[key] = name = self.name(prefix)
            self.define(name, body)
        return self._names[key]

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(option.strip() or '""' for option in options)))

    def is_token(self, mark: str) -> bool:
        """Whether it starts with one of the vocabulary's marks."""
        return self._tokens.match(mark) is not None

    def fixed(self, *parts: str) -> str:
        pieces = [""]  # text and terms by turns
        for part in parts:
            first, *rest = [part] if isinstance(part, Verbatim) else self._split(part)
            pieces[-1] += first
            pieces += rest
        return " ".join(piece if at % 2 else literal(piece) for at, piece in enumerate(pieces) if piece)

    def text(self, avoid: Iterable[str], then: str = "", only: Sequence[str] = ()) -> str:
        """One run of text that spells none of `avoid` and matches each of `only`, and then fixed text."""
        marks = " | ".join(map(literal, dict.fromkeys(filter(None, avoid))))
        run = self.rule(" & ".join([ANY, *only, *([f"~({ANY} ({marks}) {ANY})"] if marks else [])]), "TEXT")
        lead = self._tokens.split(then)[0]
        run = self.rule(f"{run} {literal(lead)}", "TEXT") if lead else run
        return f"{run} {self.fixed(then.removeprefix(lead))}"

    def free_text(
        self, avoid: Sequence[str], then: str = "", not_first: Iterable[str] = (), marks: Iterable[str] = ()
    ) -> str:
        """As `text`, with the vocabulary's words and `marks` anywhere in it. It starts with none of `not_first`."""
        starts = " | ".join(map(literal, filter(None, not_first)))
        only = [f"~(/\\s*/ ({starts}) {ANY})"] if starts else []
        between = [self.fixed(mark) for mark in marks if self.is_token(mark)]
        between += [f"<[{_ranges(self._vocabulary.words)}]>"] if self._vocabulary.words else []
        if not between:
            return self.text(avoid, then, only)
        token = self.either(between)
        longer = f"{self.text(avoid, '', only)} {token} ({self.text(avoid)} {token})* {self.text(avoid, then)}"
        return self.either([self.text(avoid, then, only), longer])

    def _split(self, text: str) -> list[str]:
        pieces = []
        for part in _NUMBERED.split(text):
            own = self._tokens.split(part)
            own[1::2] = [f"<[{self._vocabulary.marks[mark]}]>" for mark in own[1::2]]
            pieces += [*own, "/[0-9]{1,6}/"]
        return pieces[:-1]


def with_start(grammar: str, format: ReplyFormat | None) -> str:
    """A grammar is compiled once for all prompts. This starts it where one of them leaves off."""
    if format is None or not grammar.endswith(_START):
        return grammar
    start = "prefill" if format.continues and format.start == "content" else format.start
    return f"{grammar.removesuffix(_START)}\nstart: from_{start}"


def write_reply(
    lark: Lark,
    dialect: Dialect | None,
    reasoning: ReasoningMarks | None,
    arguments: Mapping[str, str],
    *,
    answer: str | None,
    must_call: bool,
    parallel: bool,
) -> None:
    """`arguments` has the terms for each tool's, by its name. `answer` has those for the content, unless it is free."""
    calls = _Calls(lark, dialect, arguments, parallel) if dialect and arguments else None
    marks = reasoning or NO_REASONING
    write = _write_messages if marks.channels else _write_sections
    for start, terms in write(lark, marks, calls, answer, must_call).items():
        lark.define(f"from_{start}", terms)
    lark.define("start", "from_start")


class _Calls:
    def __init__(self, lark: Lark, dialect: Dialect, arguments: Mapping[str, str], parallel: bool) -> None:
        self.bare_openings = list(bare_forms(dialect))
        self.openings = dialect.all_openings
        self._lark, self._dialect = lark, dialect
        one = self._one(arguments)
        more = f"({lark.fixed(dialect.separator, dialect.open)} {one})*" if parallel and dialect.parallel else ""
        self.rest = lark.rule(f"{one} {more} {lark.fixed(dialect.section_close)}")  # after one of `heads`
        wrappers = [mark for mark in dialect.wrapper if lark.is_token(mark)] or dialect.wrapper[:1] or [""]
        forms = (dialect.section_open or dialect.open, *dialect.other_openings)
        inner = dialect.open if dialect.section_open else ""
        self.heads = [wrapper + form + inner for wrapper in wrappers for form in forms]
        self.with_marks = [f"{lark.fixed(head)} {self.rest}" for head in self.heads]
        self.bare = [f"{lark.fixed(dialect.section_open)} {self.rest}"] if dialect.bare else []

    def _one(self, arguments: Mapping[str, str]) -> str:
        """A call, less its `open`."""
        lark, dialect = self._lark, self._dialect
        if dialect.keys:  # in the lexemes of JSON, since an answer in JSON may start alike
            name_key, arguments_key = (literal(literal(key)) for key in dialect.keys)
            named = (f'{literal(literal(name))} ", " {arguments_key} ": " {own}' for name, own in arguments.items())
            return lark.rule(f'"{{" {name_key} ": " {lark.either(named)} "}}" {lark.fixed(dialect.close)}')

        def head(name: str) -> str:
            if not dialect.id_mark:
                return lark.fixed(dialect.name_prefix, Verbatim(name), dialect.middle)
            with_id = f"{lark.fixed(Verbatim(name), dialect.id_mark)} /[A-Za-z0-9]{{9}}/ {lark.fixed(dialect.middle)}"
            return f"({lark.fixed(Verbatim(name), dialect.middle)} | {with_id})"

        named = (f"{head(name)} {own}" for name, own in arguments.items())
        return lark.rule(f"{lark.either(named)} {lark.fixed(dialect.close)}")


def _write_sections(
    lark: Lark, marks: ReasoningMarks, calls: _Calls | None, answer: str | None, must_call: bool
) -> dict[str, str]:
    """Reasoning, then the answer or the calls."""
    openings = calls.openings if calls else ()
    opened, closed = lark.fixed(marks.answer_open), lark.fixed(marks.answer_close)

    def after_reasoning(is_open: bool, is_prefilled: bool = False, gap: str = _SPACE) -> str:
        """`is_open` says that the prompt has opened the answer."""
        options = [] if answer is None or must_call else [answer if is_open or not opened else f"({opened})? {answer}"]
        if calls is None:
            return f"{gap} {lark.either(options)}"
        direct = lark.either(calls.with_marks + ([] if is_prefilled else calls.bare))
        # Where a mark closes the whole reply, the answer's marks come before the calls even with nothing between them.
        empty = f"({'' if is_open else opened} {closed})?" if marks.reply_close else ""
        options = [f"{gap} {lark.either([*options, f'{empty} {direct}'])}"]
        if answer is None and not must_call:
            not_first = () if is_prefilled else (marks.open, *calls.bare_openings)
            own = (marks.answer_open, marks.answer_close, marks.reply_close)
            options.append(lark.free_text(openings, "", not_first, own))
            options += (f"{lark.free_text(openings, head, not_first, own)} {calls.rest}" for head in calls.heads)
        return lark.either(options)

    rules = {"content": after_reasoning(True), "prefill": after_reasoning(True, True)}
    rules["start"] = after_reasoning(False, gap="" if answer else _SPACE)  # there, a space would be in the content
    if marks.open:
        thought = lark.free_text((marks.close, marks.answer_open, *openings), marks.close)
        rules["reasoning"] = lark.rule(f"{thought} {after_reasoning(False)}")
        rules["start"] += f" | {_SPACE} {lark.fixed(marks.open)} {rules['reasoning']}"
    return rules


def _write_messages(
    lark: Lark, marks: ReasoningMarks, calls: _Calls | None, answer: str | None, must_call: bool
) -> dict[str, str]:
    """Harmony: a message of reasoning, then a final one or a call."""
    final = answer or lark.free_text(_HARMONY_ENDS)
    message = lark.rule(lark.free_text(_HARMONY_ENDS, marks.close))
    options = [] if must_call else [f"{lark.fixed(marks.answer_open)} {final}"]
    if calls:
        call = lark.either(calls.with_marks)
        options.append(call if must_call or answer else f"({lark.fixed(HARMONY_PREAMBLE)} {message})? {call}")
    last = lark.either(options)
    content = f"{lark.fixed(marks.close)} {last}" if must_call else final
    start = f"({lark.fixed(marks.open)} {message})? {last}"
    return {"start": start, "reasoning": f"{message} {last}", "content": content, "prefill": content}


def _ranges(ids: list[int]) -> str:
    runs: list[list[int]] = []
    for id in sorted(ids):
        if runs and runs[-1][1] == id - 1:
            runs[-1][1] = id
        else:
            runs.append([id, id])
    return ",".join(f"{first}-{last}" for first, last in runs)
