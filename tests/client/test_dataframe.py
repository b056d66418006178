import io
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from towline.client import Client, Refused

GREEDY = {"temperature": 0, "max_tokens": 5, "ignore_eos": True}
COLUMNS = {"input_column": "text", "output_column": "answer"}


@pytest.fixture
def client(served):
    return Client(served.url)


def texts(served, prompts):
    return [choice["text"] for choice in served.complete(prompt=prompts, **GREEDY)["choices"]]


@pytest.mark.parametrize(
    "index", [[7, 7, 2, 7], pd.MultiIndex.from_tuples([("b", 1), ("a", 2), ("b", 1), ("a", 0)], names=["x", "y"])]
)
def test_answers_line_up_with_any_index_and_the_frame_is_left_alone(served, client, index):
    prompts = ["Once upon", "The river", "Tea", "1, 2, 3"]
    frame = pd.DataFrame({"text": prompts, "other": range(4)}, index=index)
    before = frame.copy()
    answered = client.predict(frame, **COLUMNS, model="tiny", window=3, **GREEDY)
    assert list(answered["answer"]) == texts(served, prompts)
    assert answered["answer_error"].isna().all()
    pd.testing.assert_frame_equal(answered.drop(columns=["answer", "answer_error"]), before)
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.filterwarnings("error:Setting a new column")
def test_columns_may_have_several_levels(served, client):
    frame = pd.DataFrame({("in", "text"): ["Tea"], ("in", "other"): [1]})
    answered = client.predict(frame, input_column=("in", "text"), output_column="answer", **GREEDY)
    assert list(answered["answer"]) == texts(served, ["Tea"])


def test_empty_cells_and_failed_rows_are_marked_and_harm_no_other(served, client):
    cells = ["Tea", None, float("nan"), pd.NA, pd.NaT, "", "word " * 2000, b"bytes", ["a", "b"], 2024, np.array([5, 6])]
    answered = client.predict(pd.DataFrame({"text": pd.Series(cells, dtype=object)}), **COLUMNS, **GREEDY)
    assert list(answered["answer"].dropna()) == [*texts(served, ["Tea", "2024"]), *texts(served, [5, 6])]
    assert list(answered["answer"].isna()) == list(answered["answer_error"].notna())
    *empty, too_long, binary, several = answered["answer_error"].dropna()
    assert empty == ["The prompt is empty."] * 5
    assert "maximum context length" in too_long
    assert "bytes" in binary and "list of str" in several


def test_a_blank_in_a_saved_column_of_numbers_changes_no_other_rows_prompt(served, client):
    saved = pd.read_csv(io.BytesIO("\ufeffyear,note\r\n2024,  \r\n,Tea\r\n1.5,7.0\r\n".encode()))
    assert saved["year"].dtype == float
    years, notes = (client.predict(saved, input_column=name, output_column="answer", **GREEDY) for name in saved)
    sent = [job.preview for job in client.list()][:4]
    assert sorted(sent) == ["1.5", "2024", "7.0", "Tea"]
    assert years["answer"][0] == texts(served, ["2024"])[0]
    assert years["answer_error"][1] == notes["answer_error"][0] == "The prompt is empty."


def test_chat_sends_each_cell_as_a_users_message(client):
    messages = [{"role": "user", "content": "Hello"}]
    answered = client.predict({"text": ["Hello", messages]}, **COLUMNS, chat=True, **GREEDY)
    assert answered["answer"] == [client.wait(client.submit(messages, **GREEDY)).text] * 2


@pytest.mark.parametrize("cells", [[], [None, None]])
def test_the_new_columns_hold_strings_even_with_no_answer_in_them(client, cells):
    answered = client.predict(pd.DataFrame({"text": cells}), **COLUMNS)
    assert (len(answered), answered["answer"].dtype, answered["answer_error"].dtype) == (len(cells), "string", "string")


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        ({"input_column": "txet"}, ValueError, "no column 'txet'. Did you mean 'text'"),
        ({"input_column": "twice"}, ValueError, "several columns called 'twice'"),
        ({"output_column": "twice"}, ValueError, "several columns called 'twice'"),
        ({"model": "tinny"}, Refused, "called 'tinny'. Known models: tiny"),
        ({"max_token": 3}, TypeError, "no option 'max_token'. Did you mean 'max_tokens'"),
        ({"temperature": -1}, Refused, "`temperature` should be greater"),
        ({"stop_token_ids": [10**6]}, Refused, "`stop_token_ids` holds token id"),
        ({"max_tokens": 512}, Refused, "leaves no room for a prompt"),
        ({"chat": True, "echo": True}, Refused, "no `echo`"),
        ({"n": 2}, ValueError, "one text for each row"),
    ],
)
def test_a_mistake_common_to_all_rows_is_one_error_before_any_job(client, mistake, kind, words):
    frame = pd.DataFrame([["Never sent"] * 3], columns=["text", "twice", "twice"])
    with pytest.raises(kind, match=words) as raised:
        client.predict(frame, **(COLUMNS | mistake))
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    assert not {"Never sent", "[]"} & {job.preview for job in client.list()}


@pytest.mark.parametrize("column", ["Tea", {7: "Tea"}])
def test_a_text_or_a_dict_is_not_taken_for_a_column(client, column):
    with pytest.raises(TypeError, match="'text' holds"):
        client.predict({"text": column}, **COLUMNS)


@pytest.mark.parametrize("progress", [True, None])
def test_the_bar_counts_rows_and_failures_and_stays_out_of_logs(client, capsys, progress):
    client.predict({"text": ["a", "", "b"]}, **COLUMNS, progress=progress, max_tokens=1)
    out, err = capsys.readouterr()
    assert out == ""
    assert ("3/3" in err and "1 failed" in err) if progress else err == ""


def test_a_predictor_keeps_its_settings_through_pickling(served, monkeypatch):
    monkeypatch.setenv("TOWLINE_COORDINATOR", served.url)
    pickled = pickle.dumps(Client().predictor(**COLUMNS, **GREEDY))
    monkeypatch.setenv("TOWLINE_COORDINATOR", "not a URL:")
    batch = pickle.loads(pickled)({"text": np.array(["Tea", None], dtype=object)})
    assert batch["answer"].to_pylist() == [*texts(served, ["Tea"]), None]


def test_a_dict_of_columns_needs_no_pandas(served):
    code = f"""
import sys
sys.modules.update(pandas=None, numpy=None, pyarrow=None)
from towline.client import Client
print(Client({served.url!r}).predict({{"text": ["a", None]}}, **{COLUMNS}, max_tokens=1)["answer_error"])
"""
    said = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    assert said.stdout == "[None, 'The prompt is empty.']\n", said.stderr
