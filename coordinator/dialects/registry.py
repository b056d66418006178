"""The dialects and the reasoning marks, by name. Stored jobs hold these names, so none may be changed or removed."""

from .records import Dialect, ReasoningMarks, Syntax, Tags

_NAME_AND_ARGUMENTS = ("name", "arguments")
_NINE_CHARACTERS = "{index:09}"


def _dsml(name: str, section: str, space: str = "") -> Dialect:
    tag = f"｜DSML｜{space}"
    return Dialect(
        name=name,
        lead="\n\n",
        section_open=f"<{tag}{section}>\n",
        open=f'<{tag}invoke name="',
        middle='">\n',
        arguments=Tags(f'<{tag}parameter name="', '" string="{is_string}">', f"</{tag}parameter>\n"),
        close=f"</{tag}invoke>\n",
        section_close=f"</{tag}{section}>",
        empty_close='"/>',
    )


def _glm(name: str, gap: str) -> Dialect:
    # Each version also writes the other's line breaks.
    return Dialect(
        name=name,
        lead=gap,
        open="<tool_call>",
        middle=gap,
        arguments=Tags("<arg_key>", f"</arg_key>{gap}<arg_value>", f"</arg_value>{gap}"),
        close="</tool_call>",
        separator=gap,
    )


def _function_tags(name: str, tag: str) -> Dialect:
    return Dialect(
        name=name,
        lead="\n\n",
        open=f"<{tag}>\n<function=",
        middle=">\n",
        arguments=Tags("<parameter=", ">\n", "\n</parameter>\n"),
        close=f"</function>\n</{tag}>",
        separator="\n",
        other_openings=("<function=",),
    )


_DIALECTS = (
    Dialect(
        name="hermes",
        lead="\n",
        open="<tool_call>\n",
        keys=_NAME_AND_ARGUMENTS,
        close="\n</tool_call>",
        separator="\n",
    ),
    _function_tags("qwen3_xml", "tool_call"),
    Dialect(
        name="llama3_json",
        keys=("name", "parameters"),
        separator="; ",
        bare=True,
        parallel=False,
        wrapper=("<|python_tag|>", ""),
    ),
    Dialect(
        name="pythonic",
        section_open="[",
        arguments=Syntax.PYTHON,
        separator=", ",
        section_close="]",
        bare=True,
        wrapper=("<|python_start|>", "<|python_end|>"),
    ),
    Dialect(
        name="mistral_v3",
        section_open="[TOOL_CALLS][",
        keys=_NAME_AND_ARGUMENTS,
        separator=", ",
        section_close="]",
        history_id=_NINE_CHARACTERS,
    ),
    Dialect(name="mistral", open="[TOOL_CALLS]", middle="[ARGS]", id_mark="[CALL_ID]", history_id=_NINE_CHARACTERS),
    Dialect(
        name="granite",
        section_open="<|tool_call|>[",
        keys=_NAME_AND_ARGUMENTS,
        separator=", ",
        section_close="]",
        other_openings=("<tool_call>[",),
    ),
    Dialect(name="gemma4", open="<|tool_call>call:", arguments=Syntax.GEMMA, close="<tool_call|>"),
    _glm("glm45", "\n"),
    _glm("glm47", ""),
    Dialect(
        name="deepseek_v3",
        section_open="<｜tool▁calls▁begin｜>",
        open="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        middle="\n```json\n",
        close="\n```<｜tool▁call▁end｜>",
        separator="\n",
        section_close="<｜tool▁calls▁end｜>",
    ),
    Dialect(
        name="deepseek_v31",
        section_open="<｜tool▁calls▁begin｜>",
        open="<｜tool▁call▁begin｜>",
        middle="<｜tool▁sep｜>",
        close="<｜tool▁call▁end｜>",
        section_close="<｜tool▁calls▁end｜>",
    ),
    _dsml("deepseek_v32", "function_calls"),
    _dsml("deepseek_v4", "tool_calls"),
    _dsml("deepseek_v41", "calls", " "),
    Dialect(
        name="kimi_k2",
        section_open="<|tool_calls_section_begin|>",
        open="<|tool_call_begin|>",
        name_prefix="functions.",
        middle=":{index}<|tool_call_argument_begin|>",
        close="<|tool_call_end|>",
        section_close="<|tool_calls_section_end|>",
        history_id="functions.{name}:{index}",
    ),
    Dialect(
        name="kimi_k3",
        section_open="<|open|>tools<|sep|>",
        open='<|open|>call tool="',
        middle='" index="{number}"<|sep|>',
        arguments=Tags('<|open|>argument key="', '" type="{type}"<|sep|>', "<|close|>argument<|sep|>", True),
        close="<|close|>call<|sep|>",
        section_close="<|close|>tools<|sep|>",
        reasoning="kimi_k3",
    ),
    # After a message, `<|start|>assistant` comes first. The prompt ends with that, and `<|call|>` ends the reply.
    Dialect(
        name="harmony",
        open="<|channel|>commentary to=functions.",
        middle=" <|constrain|>json<|message|>",
        separator="<|call|><|start|>assistant",
        parallel=False,
        reasoning="harmony",
    ),
)

# The more particular come first, because detection takes the first that fits.
_REASONING = (
    ReasoningMarks(
        "harmony",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        channels=True,
    ),
    ReasoningMarks(
        "kimi_k3",
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        "<|open|>response<|sep|>",
        "<|close|>response<|sep|>",
        "<|close|>message<|sep|>",
    ),
    ReasoningMarks("gemma4", "<|channel>thought", "<channel|>"),
    ReasoningMarks("mistral", "[THINK]", "[/THINK]"),
    ReasoningMarks("granite", "<think>", "</think>", "<response>", "</response>"),
    ReasoningMarks("think", "<think>", "</think>"),
)

DIALECTS = {dialect.name: dialect for dialect in _DIALECTS}
REASONING = {marks.name: marks for marks in _REASONING}
