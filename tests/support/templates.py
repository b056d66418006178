"""Small chat templates, each with one of the habits that real ones have with tools and reasoning."""

_TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|done|>{% endif %}"


def chat_template(calls="", *, tools=_TOOLS, prompt="", condition="message.tool_calls"):
    """`calls` writes the `calls` of a message, and `prompt` ends the generation prompt."""
    return (
        tools + "{% for message in messages %}<|turn|>{{ message.role + '\n' }}{{ message.content or '' }}"
        "{% if " + condition + " %}{% set calls = message.tool_calls %}" + calls + "{% endif %}<|done|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant{{ '\n' }}" + prompt + "{% endif %}"
    )


def each_call(body):
    """`body` has `id`, `name` and `arguments`."""
    names = "{% set id, name, arguments = call.id, call.function.name, call.function.arguments %}"
    return "{% for call in calls %}" + names + body + "{% endfor %}"


def each_argument(body):
    return "{% for key, value in arguments.items() %}" + body + "{% endfor %}"


JSON_CALL = '{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}'
HERMES_CALLS = each_call("<tool_call>\n" + JSON_CALL + "\n</tool_call>")
HERMES = chat_template(HERMES_CALLS)
OPENS_THINKING = chat_template(HERMES_CALLS, prompt="<think>{{ '\n' }}{# </think> #}")
TAGGED = chat_template(
    each_call(
        "<tool_call>\n<function={{ name }}>\n"
        + each_argument("<parameter={{ key }}>\n{{ value }}\n</parameter>\n")
        + "</function>\n</tool_call>"
    )
)
LISTS_ONLY = chat_template(tools="{% if tools %}Call with <|tool_call|> and a JSON list.{% endif %}" + _TOOLS)
NO_TOOLS = chat_template(tools="")
