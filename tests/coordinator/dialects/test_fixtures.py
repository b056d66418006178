"""The parser against `canitoolcall`'s replies of real models, whitespace included."""

import json
from functools import cache
from importlib.resources import files
from random import Random

from .parsing import at_marks, cut, format_of, stream, summary

# The fixtures come without templates. The first entry whose key is in a model's name gives its dialect and reasoning.
MODELS = {
    "DeepSeek-V3-": ("deepseek_v3", "think"),
    "DeepSeek-V3.1": ("deepseek_v31", "think"),
    "DeepSeek-V3.2": ("deepseek_v32", "think"),
    "DeepSeek-V4-": ("deepseek_v4", "think"),
    "DeepSeek-V4.1": ("deepseek_v41", "think"),
    "gemma-4": ("gemma4", "gemma4"),
    "GLM-4.5": ("glm45", "think"),
    "GLM": ("glm47", "think"),
    "gpt-oss": ("harmony", "harmony"),
    "Kimi-K2": ("kimi_k2", "think"),
    "Kimi-K3": ("kimi_k3", "kimi_k3"),
    "Llama-3": ("llama3_json", None),
    "Llama-4": ("pythonic", None),
    "Mistral-7B": ("mistral_v3", None),
    "Magistral-Small-2506": ("mistral", "think"),
    "mistralai": ("mistral", "mistral"),
    "Qwen3-0.6B": ("hermes", "think"),
    "Qwen3-4B": ("hermes", "think"),
    "Qwen": ("qwen3_xml", "think"),
}
# These expect some of the reply to be thrown away, which Towline returns after the expected content.
MORE_CONTENT = {
    "deepseek/v32-truncated-second-parallel-call",
    "deepseek/v4-truncated-second-parallel-call",
    "deepseek/v41-truncated-second-parallel-call",
    "gemma4/truncated-second-parallel-call",
    "gemma4/vllm-text-before-call",  # a space, which `sglang-text-before-call` expects to be kept
    "gpt-oss/harmony-truncated-in-header",
    "gpt-oss/llamacpp-builtin-python-recipient",
    "kimi/k2i-vllm-empty-tool-section",
    "kimi/k2i-vllm-noise-between-markers",
    "mistral/v13think-stop-at-open-marker",
    "qwen3-hermes/truncated-second-parallel-call",
    "qwen3-xml/q38-truncated-at-tool-call-open",
}


@cache
def fixtures():
    """Each one, with its format, its family's marks and the events of its whole text."""
    found = []
    for folder in filter(lambda each: each.is_dir(), (files("canitoolcall") / "_data/fixtures").iterdir()):
        family = json.loads((folder / "family.json").read_bytes())
        prompts = {model["repo"]: model.get("default_generation_prompt", "") for model in family["reference_models"]}
        lines = [line for file in folder.iterdir() if file.name.endswith(".jsonl") for line in file.open("rb")]
        for fixture in map(json.loads, lines):
            model = fixture["models"][0]
            names = next(names for part, names in MODELS.items() if part in model)
            tools = {tool["function"]["name"]: tool["function"].get("parameters") for tool in fixture["tools"]}
            format = format_of(*names, tools, fixture.get("generation_prompt") or prompts[model])
            events = stream(format, [fixture["raw_output"]], "truncated" in fixture["tags"])
            found.append((fixture, format, family["markers"], events))
    return found


def canonical(value):
    """Tells `true` from 1, as `==` does not."""
    return json.dumps(value, sort_keys=True)


def test_replies_parse_as_expected():
    cases = [(fixture, events) for fixture, _, _, events in fixtures() if "expected" in fixture]
    missed = set()
    for fixture, events in cases:
        reasoning, content, calls = summary(events)
        expected = fixture["expected"]
        parsed = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls]
        assert canonical(parsed) == canonical(expected["tool_calls"]), fixture["id"]
        assert reasoning == (expected["reasoning_content"] or ""), fixture["id"]
        assert content.startswith(expected["content"] or ""), fixture["id"]
        if content != (expected["content"] or ""):
            missed.add(fixture["id"])
    assert missed <= MORE_CONTENT
    assert len(cases) >= 434
    assert len(missed) <= 0.05 * len(cases)


def test_broken_replies_come_back_as_text():
    cases = [(fixture, events) for fixture, _, _, events in fixtures() if "expected_error" in fixture]
    assert cases
    for fixture, events in cases:
        reasoning, content, calls = summary(events)
        assert not calls, fixture["id"]
        assert fixture["raw_output"].removesuffix("<|end|>")[-8:] in reasoning + content, fixture["id"]


def test_every_chunking_gives_the_same_events():
    random = Random(0)
    for fixture, format, marks, events in fixtures():
        text, cut_off = fixture["raw_output"], "truncated" in fixture["tags"]
        for pieces in (text, cut(text, random, 8), cut(text, random, 40)):
            assert stream(format, pieces, cut_off) == events, fixture["id"]
        assert stream(format, at_marks(text, marks), cut_off, specials=marks) == events, fixture["id"]
