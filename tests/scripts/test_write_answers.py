import csv
import io
import json
from pathlib import Path

import pytest

from towline.client import Failure, Result
from towline.scripts.submitting.read_prompts import CsvStyle, PromptFile, Row
from towline.scripts.submitting.write_answers import choose_format


def answer(text):
    choice = {"index": 0, "text": text, "finish_reason": "stop", "logprobs": None}
    return Result(job_id="job-1", reply={"choices": [choice]})


def written(name, fields, result, style=None):
    row = Row(1, fields)
    format = choose_format(Path(name), PromptFile([row], style), whole_replies=False, with_tools=False)
    return (format.heading() + format.entry(row, result)).decode()


@pytest.mark.parametrize("text", ["=1+1", " =SUM(A1)", "+1", "-1+2", "@cmd", "\t1", "\n=1"])
def test_an_answer_never_becomes_a_formula_and_the_users_own_cells_are_untouched(text):
    content = written("out.csv", {"score": "-3"}, answer(text), CsvStyle(",", bom=False))
    (row,) = csv.DictReader(io.StringIO(content, newline=""))
    assert (row["score"], row["text"]) == ("-3", "'" + text)


def test_a_csv_is_saved_as_its_input_was():
    content = written("out.csv", {"id": "1"}, answer('a,=b;"c"'), CsvStyle(";", bom=True))
    assert content == '\ufeff"id";"text";"finish_reason";"error"\r\n"1";"a,=b;""c""";"stop";""\r\n'


def test_an_answer_never_takes_the_place_of_a_field():
    entry = json.loads(written("out.jsonl", {"text": "mine"}, answer("the model's")))
    assert (entry["text"], entry["towline_text"]) == ("mine", "the model's")


def test_an_answer_is_one_line_by_any_readers_count():
    text = "a\nb\r\u2028\x85\\n é"
    (line,) = written("out.jsonl", {"odd": "\ud800"}, answer(text)).splitlines()
    assert json.loads(line)["text"] == text
    assert written("out.txt", {}, answer(text)) == r"a\nb\r\u2028\x85\\n é" + "\n"
    assert written("out.txt", {}, Result(error=Failure("No."))) == "\n"
