"""The dialects and the reasoning marks, by name. Stored jobs hold these names, so none may be changed or removed."""

from dataclasses import replace

from .records import Dialect, ReasoningMarks, Syntax, Tags

_NAME_AND_ARGUMENTS = ("name", "arguments")
_NINE_CHARACTERS = "{index:09}"
_PYTHON_MARKS = ("<|python_tag|>", "<|python_start|>", "<|python_end|>")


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
    return Dialect(
        name=name,
        lead=gap,
        open="<tool_call>",
        middle=gap,
        arguments=Tags("<arg_key>", f"</arg_key>{gap}<arg_value>", f"</arg_value>{gap}"),
        close="</tool_call>",
        separator=gap,
    )


def _json_list(name: str, open: str, close: str = "") -> Dialect:
    return Dialect(
        name=name, section_open=f"{open}[", keys=_NAME_AND_ARGUMENTS, separator=", ", section_close=f"]{close}"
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
    Dialect(
        name="qwen3_xml",
        lead="\n\n",
        open="<tool_call>\n<function=",
        middle=">\n",
        arguments=Tags("<parameter=", ">\n", "\n</parameter>\n"),
        close="</function>\n</tool_call>",
        separator="\n",
        other_openings=("<function=",),
    ),
    Dialect(
        name="llama3_json",
        keys=("name", "parameters"),
        separator="; ",
        bare=True,
        parallel=False,
        wrapper=_PYTHON_MARKS,
        other_bare="pythonic",
    ),
    Dialect(
        name="pythonic",
        section_open="[",
        arguments=Syntax.PYTHON,
        separator=", ",
        section_close="]",
        bare=True,
        wrapper=_PYTHON_MARKS,
        other_bare="llama3_json",
    ),
    replace(_json_list("mistral_v3", "[TOOL_CALLS]"), history_id=_NINE_CHARACTERS),
    Dialect(name="mistral", open="[TOOL_CALLS]", middle="[ARGS]", id_mark="[CALL_ID]", history_id=_NINE_CHARACTERS),
    replace(_json_list("granite", "<|tool_call|>"), other_openings=("<tool_call>[",), bare_list=True),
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
    _json_list("nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    Dialect(
        name="lfm2",
        section_open="<|tool_call_start|>[",
        arguments=Syntax.PYTHON,
        separator=", ",
        section_close="]<|tool_call_end|>",
    ),
    Dialect(
        name="minimax_m2",
        lead="\n",
        section_open="<minimax:tool_call>\n",
        open='<invoke name="',
        middle='">\n',
        arguments=Tags('<parameter name="', '">', "</parameter>\n"),
        close="</invoke>\n",
        section_close="</minimax:tool_call>",
    ),
    Dialect(
        name="seed_oss",
        lead="\n",
        open="<seed:tool_call>\n<function=",
        middle=">\n",
        arguments=Tags("<parameter=", ">", "</parameter>\n"),
        close="</function>\n</seed:tool_call>",
        separator="\n",
    ),
    # `open` follows `<|start|>assistant`, with which the prompt ends. `<|call|>` ends the reply.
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
    ReasoningMarks("seed_oss", "<seed:think>", "</seed:think>"),
    ReasoningMarks("granite32", "Here is my thought process:", "Here is my response:"),
    ReasoningMarks("granite", "<think>", "</think>", "<response>", "</response>"),
    ReasoningMarks("think", "<think>", "</think>"),
)

DIALECTS = {dialect.name: dialect for dialect in _DIALECTS}
REASONING = {marks.name: marks for marks in _REASONING}


def bare_forms(dialect: Dialect) -> dict[str, Dialect]:
    """The forms in which its calls may start an answer with no mark, by their first character."""
    if dialect.bare_list:
        return {"[": replace(dialect, section_open="[", other_openings=(), bare=True)}
    forms = (dialect, DIALECTS.get(dialect.other_bare, dialect)) if dialect.bare else ()
    return {each.section_open or "{": each for each in forms}
