"""The example, on three tiny models that share one worker."""

import itertools
import re
import statistics

import pytest

from examples.best_of_four import LEAD_IN, best_of_four
from tests.support.models import Oracle, save_tiny_model
from towline.client import Client


def mean_logprob(oracle, question, answer):
    lead_in = LEAD_IN.format(question=question)
    start, ids = (oracle.tokenizer.encode(text) for text in (lead_in, f"{lead_in} {answer}"))
    logprobs = oracle.logprobs(ids)
    return statistics.fmean(float(logprobs[position - 1, ids[position]]) for position in range(len(start), len(ids)))


def test_the_best_answer_is_the_one_that_the_unsplit_judges_prefer_and_each_model_takes_one_turn(
    cluster, tiny_model, tmp_path
):
    judges = [save_tiny_model(tmp_path / f"judge{seed}", seed=seed) for seed in (1, 2)]
    cluster.start(tiny_model, 1, "--model", judges[0], "--model", judges[1])
    client, names = Client(cluster.url), [str(folder) for folder in (tiny_model, *judges)]
    questions = ["Why tea?", None, "Où est le café?", "word " * 2000, "Which river?"]
    rows = list(client.run(best_of_four(*names, seed=0), questions))

    assert [row["question"] for row in rows] == questions
    assert [row.error and row.error.code for row in rows[1::2]] == ["function_raised", "context_length_exceeded"]
    oracles = [Oracle(folder) for folder in judges]
    for row in rows[::2]:
        assert (row.error, len(row["answers"])) == (None, 4)
        assert list(row.seconds) == ["answers", "first", "second", "scores", "best"]
        for answer, score in zip(row["answers"], row["scores"], strict=True):
            if answer.strip():
                expected = statistics.fmean(mean_logprob(oracle, row["question"], answer) for oracle in oracles)
                assert score == pytest.approx(expected, abs=0.01)
        assert row["scores"][row["answers"].index(row["best"])] == max(row["scores"])

    swaps = re.findall(r'^towline_model_swaps_total\{model="(.*)"\} (.*)', cluster.get("/metrics").text, re.MULTILINE)
    assert {model: float(count) for model, count in swaps if float(count)} == dict.fromkeys(names[1:], 1)
    jobs = list(client.list())[::-1]
    turns = [list(turn) for _, turn in itertools.groupby(jobs, key=lambda job: job.model)]
    assert [(turn[0].model, len(turn)) for turn in turns] == list(zip(names, (3, 12, 12), strict=True))
    for earlier, later in itertools.pairwise(turns):
        assert max(job.ended_at for job in earlier) <= later[0].created_at
