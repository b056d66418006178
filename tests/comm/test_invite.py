"""An invite's text, as mail, shells and editors hand it on."""

import quopri
import re
import textwrap

import pytest

from towline.comm.http import TowlineError
from towline.comm.invite import MAX_URL_BYTES, Invite, holds_invite, parse_invite, token_in

INVITE = Invite("https://[2001:db8::1]:5000/a%20b", bytes(range(16)), "ab" * 32)
TEXT = INVITE.encode()


def refusal(text):
    with pytest.raises(TowlineError) as refused:
        parse_invite(text, "The mail")
    assert not re.search("[a-z2-7]{16}", str(refused.value))
    return str(refused.value)


@pytest.mark.parametrize("pin", [None, "0" * 64])
@pytest.mark.parametrize("size", [8, 9, 10, 11, 12, MAX_URL_BYTES])
def test_it_is_one_shell_word_that_reads_back(size, pin):
    invite = Invite("http://".ljust(size, "h"), bytes(16), pin)
    assert re.fullmatch("[a-z0-9_]+", invite.encode())
    assert parse_invite(f"{invite.encode()} and more words", "It") == invite


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{TEXT}\r\n",
        f"\u201c{TEXT}\u201d.",
        f"export TOWLINE_INVITE='{TEXT}'  # from `towline invite`",
        "Here it is:\n" + "\r\n".join(f"> {line}" for line in textwrap.wrap(TEXT, 11)) + "\nBest, Ann",
        quopri.encodestring(TEXT.encode()).decode(),
        "\u200b-\n".join(textwrap.wrap(TEXT.upper(), 40)),
        TEXT.replace("_", "\\_"),
        f"{TEXT[:50]}...\n{TEXT}\n{TEXT}",
    ],
    ids=["bom", "quotes", "shell", "reply", "quoted-printable", "hyphenated", "markdown", "repeated"],
)
def test_what_was_done_to_it_on_the_way_is_undone(text):
    assert parse_invite(text, "It") == INVITE


def test_every_truncation_and_every_changed_character_is_refused_unquoted():
    start = TEXT.index("1") + 1
    for end in range(start, len(TEXT)):
        assert "The mail holds an invite that is cut short" in refusal(TEXT[:end])
        flipped = "a" if TEXT[end] >= "q" or TEXT[end].isdigit() else "q"  # its top bit, which is never padding
        assert re.search("damaged|cut short", refusal(TEXT[:end] + flipped + TEXT[end + 1 :]))
    assert "holds no invite" in refusal(TEXT[start:])
    assert "2 different invites" in refusal(f"{TEXT}\n{Invite('http://other', bytes(16)).encode()}")


def test_only_its_text_and_its_bearer_show_the_token():
    assert repr(INVITE) == f"Invite(url='{INVITE.url}', pin='{INVITE.pin}')"
    assert holds_invite(f"--coordinator={TEXT[:30]}")
    assert not holds_invite("towline_invite_1.txt")
    assert token_in(INVITE.bearer(b"one")) == token_in(INVITE.bearer(b"another")) == INVITE.token.hex()
    assert INVITE.bearer(b"one") != INVITE.bearer(b"another")
