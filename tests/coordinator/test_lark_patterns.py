import re

import pytest

from towline.coordinator.protocol.lark_pattern import lark_pattern

EDITS = r"""
// Changes to files.
?start: (edit | drop)+ ["END"i]
edit: "edit* " path LF line~1..2 -> change
    | "mode " "0".."7"{3} LF
drop: "drop " path (", " SIGNED_NUMBER)? LF
path: /[a-z\/]+/i
line: ("+" | "-") /.*/ "\n"  # any text
%import common.LF
%import common (SIGNED_NUMBER, WS)
"""


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        ('edit* a/B\n+"é"\n-\ndrop c, -1.5e3\nmode 644\nend', True),
        ("drop c\n", True),
        ("editt a\n+\n", False),
        ("edit* a\n+\n+\n+\n", False),
        ("mode 648\n", False),
        ("drop c\nENDEND", False),
        ("", False),
    ],
)
def test_a_pattern_matches_what_its_grammar_does(text, fits):
    assert bool(re.fullmatch(lark_pattern(EDITS), text)) == fits


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ('start: "(" more ")"\nmore: start?', "'start' contains itself"),
        ('start: "a"\n%ignore " "', "%ignore"),
        ('start: "a"\nstart: "b"', "'start:' is not supported"),
        ('other: "a"', "'start' is not defined"),
        (r'start: "\ud800"', "escape"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(50)) + 'r50: "a"', "too large"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(2000)) + 'r2000: "a"', "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_a_grammar_that_is_no_short_pattern_is_refused_with_the_reason(grammar, reason):
    with pytest.raises(ValueError, match=reason):
        lark_pattern(grammar)
