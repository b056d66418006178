"""Stock lm-eval scores the same through Towline as through its own `transformers` back end."""

import json
import os
from unittest import mock

import pytest

from tests.support.forking import CONTEXT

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
    "write_as_hf": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[gold]}}",
        "generation_kwargs": {"until": ["\n"], "max_new_tokens": 5, "num_beams": 1, "do_sample": False},
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_target": "question", "doc_to_text": "", "description": ""},
}
METRICS = {"choose": "acc", "write": "exact_match", "write_as_hf": "exact_match", "read": "word_perplexity"}


def answers(folder, back_ends):
    """For each back end, each task's answers. Its command line would first index 14,000 task files of its own."""
    os.environ.update(HF_DATASETS_OFFLINE="1", HF_DATASETS_CACHE=str(folder / "cache"))
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    def run(model, arguments):
        tasks = TaskManager(include_path=folder, include_defaults=False)
        arguments = ",".join(f"{key}={value}" for key, value in arguments.items())
        results = simple_evaluate(
            model=model, model_args=arguments, tasks=list(TASKS), task_manager=tasks, batch_size=4, device="cpu"
        )
        return {task: [sample["filtered_resps"] for sample in results["samples"][task]] for task in TASKS}

    with mock.patch("lm_eval.evaluator.add_env_info"):  # which takes seconds to list the machine's packages
        return [run(*back_end) for back_end in back_ends.items()]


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
    back_ends = {
        "local-completions": {
            "model": "tiny",
            "base_url": f"{served.url}/v1/completions",
            "tokenizer": tiny_model,
            "tokenizer_backend": "huggingface",
            "max_length": 512,
        },
        "hf": {"pretrained": tiny_model, "dtype": "float32"},
    }
    with CONTEXT.Pool(1) as pool:  # lm-eval seeds every generator, and sets up logging
        ours, stock = pool.apply(answers, (tmp_path, back_ends))

    def both(task):
        return list(zip(ours[task], stock[task], strict=True))

    assert [len(both(task)) for task in TASKS] == [len(ITEMS)] * len(TASKS)
    for got, expected in both("choose"):
        assert [float(score) for score, _ in got] == pytest.approx([float(score) for score, _ in expected], abs=3e-4)
        assert [greedy for _, greedy in got] == [greedy for _, greedy in expected]
    for got, expected in both("write") + both("write_as_hf"):
        assert got == expected
    for got, expected in both("read"):
        assert float(got[0]) == pytest.approx(float(expected[0]), abs=3e-4)
