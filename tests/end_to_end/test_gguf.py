"""A GGUF mixture on real workers, with a GGUF draft model, and a second GGUF model that takes turns with it."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import wait_for
from tests.support.gguf import tiny_gguf
from tests.support.traps import Trap

CHAT = [{"role": "user", "content": "How are you today?"}]
TOKENS = 24


def chat(tiny):
    """A prompt's length, and the unsplit model's greedy reply."""
    tokenizer = tiny.oracle.tokenizer
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    ids = list(prompt)
    for _ in range(TOKENS):
        ids.append(int(tiny.oracle.logprobs(ids)[-1].argmax()))
    rows = tiny.oracle.logprobs(ids)[len(prompt) - 1 : -1]
    return len(prompt), rows.max(dim=1).values.tolist()


def test_a_mixture_chats_with_drafts_and_outlives_a_stage_and_a_swap(cluster, tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size": 256, "head_dim": 64, "intermediate_size": 256}
    models = {
        "mixture": tiny_gguf("granitemoe", "Q4_K", **sizes),
        "other": tiny_gguf("llama", "Q4_K", seed=1, **sizes),
    }
    first_part = models["mixture"].write(tmp_path / "mixture.gguf", split_max_tensors=12)
    models["other"].write(tmp_path / "others/other-Q4_K_S.gguf")
    flags = ["--model", f"{tmp_path}/others:Q4_K_S", "--served-name", "mixture", "--served-name", "other", "--verbose"]
    flags += ["--draft-model", models["mixture"].write(tmp_path / "draft.gguf"), "--draft-model", ""]
    cluster.start_coordinator("--swap-wait", 1, "--silence-timeout", 120)
    traps = {}

    def add_worker():
        trap = Trap(tmp_path / f"trap-{len(traps)}")
        worker = cluster.start_worker(first_part, 2, *flags, before=trap.install)
        traps[worker] = trap
        return worker

    def ask(name):
        body = {"messages": CHAT, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": True}
        response = cluster.post("/v1/chat/completions", body | {"model": name})
        assert response.ok, response.text
        (choice,) = response.json()["choices"]
        found = [token["logprob"] for token in choice["logprobs"]["content"]]
        assert found == pytest.approx(expected[name][1], abs=2e-3)
        return choice["message"]["content"]

    workers = [add_worker(), add_worker()]
    expected = {name: chat(tiny) for name, tiny in models.items()}
    first, last = cluster.ready(workers)
    calm = ask("mixture")

    traps[last].hold(expected["mixture"][0] + TOKENS // 2)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask, "mixture")
        traps[last].wait_until_sprung()
        last.kill()
        add_worker()
        assert reply.result() == calm

    ask("other")
    assert ask("mixture") == calm
    wait_for(
        lambda: any(re.search(r"\b[1-9]\d* of \d+ drafts were accepted", line) for line in first.lines), "drafts", 10
    )
