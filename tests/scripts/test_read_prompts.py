import json

import pytest

from towline.scripts.console import CommandError
from towline.scripts.submitting.read_prompts import read_prompts

PROMPTS = ["Tea, please", "Café\u2028au; lait"]
TXT = "Tea, please\nCafé\u2028au; lait\n"
JSONL = '"Tea, please"\n{"prompt": "Café\u2028au; lait"}\n'
CSV = 'id,prompt\n1,"Tea, please"\n2,Café\u2028au; lait\n'


@pytest.fixture
def read(tmp_path):
    def read(kind, content, column=None):
        path = tmp_path / f"prompts.{kind}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(path, column)

    return read


def prompts(file):
    return [row.problem or row.request["prompt"] for row in file.rows]


@pytest.mark.parametrize(("kind", "clean"), [("txt", TXT), ("jsonl", JSONL), ("csv", CSV), ("CSV", CSV)])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", "\n\n  \n"),
        lambda text: text.rstrip("\n"),
    ],
    ids=["clean", "bom", "crlf", "cr", "blank lines", "no last newline"],
)
def test_however_a_file_is_saved_it_gives_the_same_prompts(read, kind, clean, save):
    assert prompts(read(kind, save(clean))) == PROMPTS


@pytest.mark.parametrize(
    "content",
    [
        'id;prompt\n1;Tea, please\n2;"Café\u2028au; lait"\n',
        "id\tprompt\n1\tTea, please\n2\tCafé\u2028au; lait\n",
        'sep=;\nid;prompt\n1;Tea, please\n2;"Café\u2028au; lait"\n',
        'ID, Prompt \n1, "Tea, please"\n2, Café\u2028au; lait\n',
        "prompt\nTea, please\nCafé\u2028au; lait\n",
        '"prompt"\n"Tea, please"\n"Café\u2028au; lait"\n',
        "My prompts,\n,\n" + CSV + ",\n",
        CSV.replace("\n", ",,\n"),
        CSV.replace("\n2,", "\nid,prompt\n2,"),
    ],
)
def test_a_csv_gives_the_same_prompts_in_any_layout(read, content):
    file = read("csv", content)
    assert prompts(file) == PROMPTS
    assert {name.lower() for name in file.rows[0].fields} <= {"id", "prompt"}


def test_a_csv_keeps_columns_that_share_a_name_or_have_none(read):
    (row,) = read("csv", ',Q,tag,tag\n0,"two\r\nlines",a,b\n', "q").rows
    assert row.fields == {"column_1": "0", "Q": "two\nlines", "tag": "a", "tag_4": "b"}
    assert row.request == {"prompt": "two\nlines"}


def test_a_very_long_cell_is_read_whole(read):
    assert prompts(read("csv", f"id,prompt\n1,{'x' * 200_000}\n")) == ["x" * 200_000]


def test_a_bad_csv_row_fails_alone_at_the_line_where_it_starts(read):
    rows = read("csv", 'id,prompt\n1,"two\nlines"\n2,Tea, please\n3,\n4,"Hi" she said\n5,fine\n').rows
    assert [row.line for row in rows] == [2, 4, 5, 6, 7]
    assert [row.line for row in rows if row.problem] == [4, 5, 6]
    assert "3 cells and the header has 2" in rows[1].problem


def test_a_bad_json_line_fails_alone(read):
    lines = ['{"prompt": ', "7", '["a"]', '{"text": "a"}', '{"prompt": "a", "messages": []}', "[" * 99_999, '"fine"']
    rows = read("jsonl", "\n".join(lines)).rows
    assert [row.line for row in rows if row.problem] == [1, 2, 3, 4, 5, 6]
    assert rows[6].request == {"prompt": "fine"}


def test_options_in_a_json_line_are_sent_and_other_fields_are_named_and_kept(read):
    file = read("jsonl", '{"id": 4, "Prompt": "Hi", "seed": 1, "stop": null, "max_token": 9, "tools": [1]}')
    assert file.rows[0].request == {"prompt": "Hi", "seed": 1, "tools": [1]}
    assert file.rows[0].fields["id"] == 4
    assert file.notices == ["Copied to the output, not sent to the model: id, max_token"]


def test_numbers_saved_from_a_data_frame_mean_what_they_did_there(read):
    (row,) = read("jsonl", '{"prompt": "Hi", "max_tokens": 2.0, "seed": NaN, "top_p": 0.5}').rows
    assert json.dumps(row.request) == '{"prompt": "Hi", "max_tokens": 2, "top_p": 0.5}'


def test_column_picks_a_json_field(read):
    assert prompts(read("jsonl", '{"question": "Why?", "prompt": "No"}', "question")) == ["Why?"]


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("txt", "Tea\nCafé\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("csv", CSV.encode("utf-16"), "line 1: this is not UTF-8"),
        ("txt", "Tea\n".encode("utf-16-le"), "line 1: there is a NUL byte"),
        ("txt", "\n \n", "holds no prompts"),
        ("csv", "", "holds no prompts"),
        ("csv", "id,prompt\n", "holds no prompts"),
        ("csv", "id;question\n1;Why?\n", "no column called 'prompt'. Line 1 has 'id', 'question'"),
        ("csv", "kind,text\nprompt,Why?\nreply,So.\n", "no column called 'prompt'"),
        ("csv", "prompt,prompt\na,b\n", "2 columns are called 'prompt'"),
        ("csv", 'id,prompt\n1,fine\n2,"open\n3,lost\n', "line 3: a quote opens a cell"),
        ("jsonl", '[\n"a",\n"b"\n]\n', "line 1: this JSON spans several lines"),
        ("jsonl", '\n{"text": "a"}\n', "Line 2: It has no `prompt` or `messages`"),
        ("xlsx", "", "must end in .txt, .jsonl or .csv"),
    ],
)
def test_a_file_that_cannot_be_read_gets_the_cause(read, kind, content, message):
    with pytest.raises(CommandError, match=message):
        read(kind, content)
