"""A tiny llama whose weights are set by hand, so that it says given texts. It thinks and calls tools as Qwen3 does.

Send a script's `prompt`, anywhere in a message, and the model says that script, at any temperature. The last prompt in
the chat counts, and a tool's result is the prompt of `AFTER_RESULT`. With none, it says `GREETING`. With
`enable_thinking: false` it leaves out the reasoning, and if it is forced to call a tool, it makes the call of `CALL`.

In the first layer, one attention head finds the last prompt, and each of the others copies one of the last tokens. In
the second, an MLP neuron fires for each script and ending of the text so far, and names the next token.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.support.models import TEXT

CONTEXT = 4096
MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]  # all special
TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\nTools:' }}
    {%- for tool in tools %}{{ '\n' }}{{ tool | tojson }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- if reasoning_effort %}{{ '<|im_start|>system\nEffort: ' + reasoning_effort + '<|im_end|>\n' }}{% endif %}
{%- for message in messages %}
    {%- if message.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' + message.content + '\n</tool_response>' }}
    {%- else %}
        {{- '<|im_start|>' + message.role + '\n' }}
        {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
        {{- message.content or '' }}
        {%- for call in message.tool_calls or [] %}
            {%- if message.content or not loop.first %}{{ '\n' }}{% endif %}
            {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
            {{- call.function.arguments | tojson }}
            {{- '}\n</tool_call>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}
""".strip()


@dataclass(frozen=True)
class Script:
    prompt: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[tuple[str, dict], ...] = ()  # each one's name and arguments

    @property
    def messages(self):
        return [{"role": "user", "content": self.prompt}]

    @property
    def answer(self):
        calls = [json.dumps({"name": name, "arguments": given}, ensure_ascii=False) for name, given in self.calls]
        return "\n".join(filter(None, [self.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))

    @property
    def text(self):
        """All that the model says, but for its EOS."""
        return (f"<think>\n{self.reasoning}\n</think>\n\n" if self.reasoning else "") + self.answer


def _tool(name, description, *fields):
    properties = {field: {"type": "string"} for field in fields}
    parameters = {"type": "object", "properties": properties, "required": [*fields], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [_tool("get_weather", "The weather in a city.", "city"), _tool("write_file", "Saves a file.", "path", "text")]

_PARIS, _ZURICH = ("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Zürich"})
_FILE = "def f(a , b):\n    return  a . b  # isn 't it ?\n" + "".join(f"x{n} = {n * n}\n" for n in range(12))

GREETING = Script("Hello.", "Hello! How can I help?")
THINKING = Script("Why is the sky blue?", "Because air scatters blue light.", "Short waves scatter most.")
CALL = Script("What is the weather in Paris?", calls=(_PARIS,))
THINKING_CALL = Script("Do I need a coat?", "Let me look.", "That depends on the weather.", (_PARIS,))
PARALLEL_CALLS = Script("Compare Paris and Zurich.", calls=(_PARIS, _ZURICH))
LONG_CALL = Script("Write the file.", "Writing it.", calls=(("write_file", {"path": "a.py", "text": _FILE}),))
CUT_OFF_CALL = Script("Give up halfway.", '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Par')
JSON_ANSWER = Script("Report in JSON.", '{"city": "Paris", "degrees": 18}', "Two fields will do.")
AFTER_RESULT = Script("<tool_response>", "It is sunny there.")
SCRIPTS = (GREETING, THINKING, CALL, THINKING_CALL, PARALLEL_CALLS, LONG_CALL, CUT_OFF_CALL, JSON_ANSWER, AFTER_RESULT)

_EOS = "<|im_end|>"
_WINDOW = 24  # the last tokens that the model sees, and its number of heads
_HEAD_DIM = 32
_BITS = 10  # of a token's id, each as 1 or -1
_ONE = 32.0  # a constant in the hidden state, which stands in for biases and steadies the norms
_ROPE_THETA = 10000.0
_GAP = 40.0  # between the logits of a choice and the next best
_FALLBACKS = ['"', "<tool_call>", _EOS]  # where no script goes on or a grammar forbids it: the last that is allowed


def save_wired_model(folder, scripts=SCRIPTS):
    """Writes a checkpoint of 2 layers, and returns its folder. The first script also answers a chat with no prompt."""
    tokenizer = wired_tokenizer(scripts)
    rules = [_rules(script, tokenizer) for script in scripts]
    prompts = [tokenizer.convert_tokens_to_ids(script.prompt) for script in scripts]
    _wire(tokenizer, prompts, rules).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def wired_tokenizer(scripts=SCRIPTS):
    """Byte-level, with each prompt as one token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    options = {"special_tokens": ["<|im_start|>", _EOS, *MARKS], "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    texts = [TEXT, json.dumps(TOOLS), "system\nuser\nassistant\n", *(script.text for script in scripts)]
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens([script.prompt for script in scripts if script.prompt not in MARKS])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_EOS, chat_template=TEMPLATE)


def _rules(script, tokenizer):
    """The next token after each of the shortest endings that decide it. An ending is a tuple, newest token first."""
    turn = "<|im_start|>assistant\n"
    ways = [(turn, script.text), (turn + "<think>\n\n</think>\n\n", script.answer)]
    if "<tool_call>" not in script.text:
        ways.append(("<tool_call>", CALL.text.removeprefix("<tool_call>")))
    steps = []
    for given, said in ways:
        before, after = tokenizer.encode(given), tokenizer.encode(said + _EOS)
        steps += [(tuple(reversed(before + after[:at])), token) for at, token in enumerate(after)]
    rules = {}
    for length in range(1, _WINDOW + 1):
        following = {}
        for ending, token in steps:
            following.setdefault(ending[:length], set()).add(token)
        rules |= {ending: min(tokens) for ending, tokens in following.items() if len(tokens) == 1}
        steps = [step for step in steps if step[0][:length] not in rules]
    assert not steps, f"the script for {script.prompt!r} repeats {_WINDOW} tokens, and then goes on in two ways"
    return rules


@torch.no_grad()
def _wire(tokenizer, prompts, rules):
    fallbacks = tokenizer.convert_tokens_to_ids(_FALLBACKS)
    said = sorted({token for each in rules for token in each.values()})
    assert len(tokenizer) <= 2**_BITS and _BITS + len(prompts) <= _HEAD_DIM

    # The parts of the hidden state.
    sizes = [1, 1, len(prompts), len(prompts), _WINDOW * _BITS, len(said)]
    one, is_plain, is_prompt, last_prompt, window, output = torch.arange(sum(sizes)).split(sizes)
    window = window.view(_WINDOW, _BITS)
    width = math.ceil(sum(sizes) / 96) * 96
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=math.ceil(sum(map(len, rules)) / 32) * 32,
        num_hidden_layers=2,
        num_attention_heads=_WINDOW,
        num_key_value_heads=1,
        head_dim=_HEAD_DIM,
        max_position_embeddings=CONTEXT,
        rope_parameters={"rope_type": "default", "rope_theta": _ROPE_THETA},
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    model.to_empty(device="cpu")
    for name, weight in model.named_parameters():
        weight.fill_(_ONE / math.sqrt(width) if "norm" in name else 0)  # such a norm changes next to nothing

    codes = (torch.arange(len(tokenizer))[:, None] >> torch.arange(_BITS) & 1) * 2.0 - 1
    embedding = model.model.embed_tokens.weight
    embedding[:, one], embedding[:, is_plain], embedding[:, window[0]] = _ONE, 1, codes
    embedding[prompts, is_plain], embedding[prompts, is_prompt] = 0, 1

    # Rotary embeddings turn the pair (i, half + i) of a query or key by its position times angles[i].
    attention, half = model.model.layers[0].self_attn, _HEAD_DIM // 2
    angles = _ROPE_THETA ** -(torch.arange(half) / half)
    queries = attention.q_proj.weight.view(_WINDOW, 2, half, width)
    outputs = attention.o_proj.weight.view(width, _WINDOW, _HEAD_DIM)
    attention.k_proj.weight[: half - 1, one] = 1 / _ONE
    attention.k_proj.weight[half - 1, is_prompt] = 1
    attention.v_proj.weight[torch.arange(_BITS), window[0]] = 1
    attention.v_proj.weight[_BITS + torch.arange(len(prompts)), is_prompt] = 1
    for back in range(1, _WINDOW):  # this head's score peaks so many tokens back
        turned = -back * angles[:-1]
        queries[back, :, :-1, int(one)] = 200 / _ONE * torch.stack([turned.cos(), turned.sin()])
        outputs[window[back], back, torch.arange(_BITS)] = 1
    queries[0, :, -1, int(one)] = 4e5 / _ONE  # head 0 scores only prompts, and less with each token of distance
    outputs[last_prompt, 0, _BITS + torch.arange(len(prompts))] = 1

    # A neuron's gate is 20 if all that it asks for holds, and at most -20 if not.
    mlp = model.model.layers[1].mlp
    neurons = ((number, *rule) for number, each in enumerate(rules) for rule in each.items())
    for neuron, (number, ending, token) in enumerate(neurons):
        gate = mlp.gate_proj.weight[neuron]
        gate[window[: len(ending)]] = 20 * codes[list(ending)]
        if number:
            gate[last_prompt[number]] = 40
        else:
            gate[last_prompt[1:]] = -40
        gate[one] = (20 - 20 * _BITS * len(ending) - 40 * bool(number)) / _ONE
        mlp.down_proj.weight[output[said.index(token)], neuron] = 1 / 20
    mlp.up_proj.weight[:, one] = 1 / _ONE
    # The first norm shrinks what the heads copy. They make up for it, or a long ending would not reach its gate.
    attention.o_proj.weight.mul_(math.sqrt(_ONE**2 + _BITS + 1) / _ONE)

    model.lm_head.weight[said, output] = _GAP * (len(fallbacks) + 3)
    model.lm_head.weight[fallbacks, one] = _GAP * torch.arange(1, len(fallbacks) + 1) / _ONE
    return model
