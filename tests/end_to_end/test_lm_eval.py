"""Stock lm-eval scores the same through Towline as through its own `transformers` back end."""

import json
import os
import subprocess
import sys

import pytest

SHOTS = "Question: What pulls a boat?\nAnswer: a horse\n\nQuestion: What is the capital of England?\nAnswer: London\n\n"
ITEMS = [
    {"question": "What is the capital of France?", "choices": ["Paris", "London", "the river"], "gold": 0},
    {"question": "How many days are in a year?", "choices": ["24", "365", "ten"], "gold": 1},
    {"question": "What does tea 🍵 cost?", "choices": ["¥300", "nothing at all", "“cheap”"], "gold": 0},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[gold]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "do_sample": False},
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_target": "question", "doc_to_text": "", "description": ""},
}
METRICS = {"choose": "acc", "write": "exact_match", "read": "word_perplexity"}


def start(folder, name, model, /, **arguments):
    command = [sys.executable, "-m", "lm_eval", "--model", model, "--device", "cpu", "--batch_size", "4"]
    command += ["--model_args", ",".join(f"{key}={value}" for key, value in arguments.items())]
    command += ["--tasks", ",".join(TASKS), "--include_path", folder, "--output_path", folder / name, "--log_samples"]
    env = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / f"{name}-cache"), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, cwd=folder, env=os.environ | env)


def answers(folder, task):
    (path,) = folder.rglob(f"samples_{task}_*.jsonl")
    return [json.loads(line)["filtered_resps"] for line in path.read_bytes().splitlines()]


def test_every_item_gets_the_same_score(served, tiny_model, tmp_path):
    (tmp_path / "items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in ITEMS))
    for task, fields in TASKS.items():
        common = {
            "task": task,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(tmp_path / "items.jsonl")}},
            "test_split": "test",
            "description": SHOTS,
            "doc_to_text": "Question: {{question}}\nAnswer:",
            "metric_list": [{"metric": METRICS[task]}],
        }
        (tmp_path / f"{task}.yaml").write_text(json.dumps(common | fields))
    url = f"{served.url}/v1/completions"
    with (
        start(tmp_path, "stock", "hf", pretrained=tiny_model, dtype="float32") as stock,
        start(
            tmp_path,
            "ours",
            "local-completions",
            model="tiny",
            base_url=url,
            tokenizer=tiny_model,
            tokenizer_backend="huggingface",
            max_length=512,
        ) as ours,
    ):
        assert (stock.wait(), ours.wait()) == (0, 0)

    def both(task):
        return list(zip(answers(tmp_path / "ours", task), answers(tmp_path / "stock", task), strict=True))

    assert [len(both(task)) for task in TASKS] == [len(ITEMS)] * len(TASKS)
    for got, expected in both("choose"):
        assert [float(score) for score, _ in got] == pytest.approx([float(score) for score, _ in expected], abs=3e-4)
        assert [greedy for _, greedy in got] == [greedy for _, greedy in expected]
    for got, expected in both("write"):
        assert got == expected
    for got, expected in both("read"):
        assert float(got[0]) == pytest.approx(float(expected[0]), abs=3e-4)
