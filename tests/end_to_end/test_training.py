"""What a training loop needs, in vLLM's forms: the ids that were sampled, and their logprobs when scored again."""

import pytest

from tests.support.models import Oracle
from tests.support.replies import joined_chat, stream

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Tell a short story about the weather, and the little boat on the long canal."}]
SAMPLED = {"max_tokens": 12, "seed": 3, "n": 2, "return_token_ids": True}


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return Oracle(tiny_model)


def own_logprobs(ids, entries):
    return [entry and entry[str(id)]["logprob"] for id, entry in zip(ids, entries, strict=True)]


def test_sampled_ids_give_the_same_logprobs_when_scored_again(served, oracle):
    letters = {id: -100 for id in range(512) if not 67 <= id < 93 and id != oracle.tokenizer.eos_token_id}
    body = SAMPLED | {"messages": MESSAGES, "logprobs": True, "logit_bias": letters, "min_tokens": 8, "n": 1}
    stop = served.post(CHAT, body | {"min_tokens": 12}).json()["choices"][0]["message"]["content"][6:9]
    eager = {"logit_bias": letters | {oracle.tokenizer.eos_token_id: 100}}
    for ending, stop_reason in (({"stop": stop}, stop), (eager, None)):
        reply = served.post(CHAT, body | ending).json()
        (choice,), prompt = reply["choices"], reply["prompt_token_ids"]
        assert prompt == oracle.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
        assert (choice["finish_reason"], choice.get("stop_reason")) == ("stop", stop_reason)
        said = oracle.tokenizer.decode(choice["token_ids"])
        assert said == choice["message"]["content"] + (stop_reason or oracle.tokenizer.eos_token)
        ids = prompt + choice["token_ids"]
        (scored,) = served.complete(prompt=ids, max_tokens=0, prompt_logprobs=0)["choices"]
        sampled = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert own_logprobs(ids, scored["prompt_logprobs"])[len(prompt) :] == pytest.approx(sampled, abs=1e-4)
        whole = oracle.logprobs(ids)[range(len(prompt) - 1, len(ids) - 1), choice["token_ids"]]
        assert sampled == pytest.approx(whole.tolist(), abs=3e-4)


def test_prompt_logprobs_have_each_token_with_its_rank_and_then_the_likeliest(served, oracle):
    body = SAMPLED | {"messages": MESSAGES, "prompt_logprobs": 3, "logprobs": True, "top_logprobs": 1}
    reply = served.post(CHAT, body).json()
    ids, (first, *entries) = reply["prompt_token_ids"], reply["prompt_logprobs"]
    assert first is None
    for id, entry, row in zip(ids[1:], entries, oracle.logprobs(ids)[:-1], strict=True):
        assert list(entry) == list(dict.fromkeys(map(str, [id, *row.topk(3).indices.tolist()])))
        for key, each in entry.items():
            logprob = float(row[int(key)])
            assert each["logprob"] == pytest.approx(logprob, abs=3e-4)
            assert (row > logprob + 3e-4).sum() < each["rank"] <= (row > logprob - 3e-4).sum()
        assert entry[str(id)]["decoded_token"] == oracle.tokenizer.decode([id])
    for choice in reply["choices"]:
        assert [len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]] == [1] * len(choice["token_ids"])

    chunks = list(stream(served, CHAT, **body))
    joined = joined_chat(chunks)
    assert chunks[0]["prompt_token_ids"] == ids
    assert own_logprobs(ids, joined["prompt_logprobs"]) == pytest.approx(own_logprobs(ids, [first, *entries]), abs=1e-4)
    for key in ("message", "token_ids"):
        assert [choice[key] for choice in joined["choices"]] == [choice[key] for choice in reply["choices"]]


@pytest.mark.parametrize("echo", [False, True])
def test_each_completion_has_its_own_prompts_ids_and_logprobs_streamed_or_not(served, oracle, echo):
    prompts = ["The capital of France", "Hello"]
    plain = SAMPLED | {"prompt": prompts, "echo": echo, "return_token_ids": False}
    body = plain | {"return_token_ids": True, "prompt_logprobs": 0}
    pieces = [piece for chunk in stream(served, **body) for piece in chunk["choices"]]
    for choice, usual in zip(served.complete(**body)["choices"], served.complete(**plain)["choices"], strict=True):
        own = [piece for piece in pieces if piece["index"] == choice["index"]]
        assert choice.items() >= usual.items()
        assert choice["text"] == "".join(piece["text"] for piece in own)
        ids = oracle.tokenizer.encode(prompts[choice["index"] // 2])
        assert [piece["prompt_token_ids"] for piece in own if "prompt_token_ids" in piece] == [ids]
        assert choice["prompt_token_ids"] == ids
        assert choice["token_ids"] == [id for piece in own for id in piece["token_ids"]]
        streamed = own_logprobs(ids, [entry for piece in own for entry in piece.get("prompt_logprobs", ())])
        assert streamed == pytest.approx(own_logprobs(ids, choice["prompt_logprobs"]), abs=1e-4)


def test_a_completion_shows_special_tokens_on_request_and_names_its_stop_id(served, oracle):
    id = oracle.tokenizer.convert_tokens_to_ids("<|im_start|>")
    body = {"prompt": "Hello", "max_tokens": 2, "logit_bias": {id: 100}, "skip_special_tokens": False}
    assert served.complete(**body)["choices"][0]["text"] == "<|im_start|>" * 2
    (stopped,) = served.complete(**body, stop_token_ids=[id], return_token_ids=True)["choices"]
    assert (stopped["text"], stopped["stop_reason"], stopped["token_ids"]) == ("", id, [id])
