"""Stop strings on the last stage, against a plain search of the whole text."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.messages import make_metadata
from towline.comm.frames import NewSequence
from towline.comm.messages import SamplingParams, SequenceState, Token
from towline.pipeline.sampling.output import SequenceOutput

SPECIAL = "<|end|>"


def say(pieces, stops, **settings):
    """The text delivered after each token, and the ending."""
    table = list(dict.fromkeys([SPECIAL, *pieces]))
    metadata = make_metadata(token_bytes=[piece.encode() for piece in table], special_ids=[0])
    state = SequenceState(index=0, choice=0, prompt=[0], max_tokens=len(pieces))
    output = SequenceOutput(
        NewSequence(0, "job", SamplingParams(seed=0, stop=stops, stream=True, **settings), state), metadata, None
    )
    text, texts = b"", []
    for piece in pieces:
        output.add_sample(Token(table.index(piece), 0.0, []))
        if delta := output.take_delta():
            text += b"".join(metadata.generated_bytes(token.id) for token in delta.tokens)
        if output.ending:
            break
        texts.append(text.decode())
    return [*texts, text[: len(text) - output.ending.trim].decode()], output.ending


@settings(max_examples=400)
@given(
    st.lists(st.text("abé", max_size=3) | st.just(SPECIAL), min_size=1, max_size=12),
    st.lists(st.text("abé", min_size=1, max_size=6), max_size=5),
)
def test_a_reply_ends_before_the_first_stop_and_only_a_possible_start_is_held_back(pieces, stops):
    texts, ending = say(pieces, stops)
    said, ends = "", [0]
    for piece, delivered in zip(pieces, texts, strict=False):
        said += piece.replace(SPECIAL, "")
        ends.append(len(said))
        if found := [said.index(stop) for stop in stops if stop in said]:
            assert (texts[len(ends) - 2 :], ending.reason) == ([said[: min(found)]], "stop")
            assert ending.stop == min((stop for stop in stops if said.startswith(stop, min(found))), key=len)
            return
        start = min(at for at in range(len(said) + 1) if at == len(said) or any(s.startswith(said[at:]) for s in stops))
        if len(ends) <= len(pieces) and SPECIAL not in pieces:
            assert delivered == said[: max(end for end in ends if end <= start)]
    assert (texts[-1], ending.reason, ending.stop) == (said, "length", None)


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        (SPECIAL, "one ", "stop"),
        (f"e {SPECIAL}", "on", "stop"),
        (f"{SPECIAL}tw", "one ", "stop"),
        (" two", "one", "stop"),
        (f"{SPECIAL}x", "one two", "length"),
        ("|", "one two", "length"),
        ("end", "one two", "length"),
        (" <", "one two", "length"),
        (">two", "one two", "length"),
    ],
)
def test_a_stop_that_spells_a_whole_special_token_stops(stop, text, reason):
    texts, ending = say(["one ", SPECIAL, "two"], [stop])
    assert (texts[-1], ending.reason, ending.stop) == (text, reason, stop if reason == "stop" else None)


def test_a_stop_that_ends_in_a_stop_id_is_not_sent_either():
    texts, ending = say(["one", "\n", SPECIAL], [f"\n{SPECIAL}"], stop_ids=[0])
    assert (texts, ending.reason, ending.stop) == (["one"] * 3, "stop", f"\n{SPECIAL}")


@pytest.mark.parametrize(("last", "stop"), [(SPECIAL, None), ("two", 2)])
def test_a_stop_id_is_named_unless_it_is_an_eos(last, stop):
    texts, ending = say(["one", last], [], stop_ids=[0, 2])
    assert (texts[-1], ending.reason, ending.stop) == ("one", "stop", stop)


def most_calls_for_a_token(pieces, stops):
    """Of Python and C functions alike."""
    counts = [0]

    def count(frame, event, _):
        if event == "call" and frame.f_code is SequenceOutput.add_sample.__code__:
            counts.append(0)
        counts[-1] += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        texts, ending = say(pieces, stops)
    finally:
        sys.setprofile(None)
    assert (texts[-1], ending.reason) == ("".join(pieces), "length")
    return max(counts[1:])


def test_the_work_for_a_token_does_not_grow_with_the_stops():
    """The reply follows a long stop, and then leaves it."""
    pieces = ["aaaaaaaaab"] * 40 + ["c", "d"]
    long = "".join(pieces[:-2]) + "x"
    others = [f"{chr(0x100 + number % 1500)}{number // 1500}" for number in range(5000)]
    assert most_calls_for_a_token(pieces, [long, *others]) == most_calls_for_a_token(pieces, [long])
