"""What a reply may hold, by its request's tools and `response_format`: the parser's format, and the grammar."""

from ..dialects.reply_format import ReplyFormat, make_format
from .bodies import ChatBody
from .model import RegisteredModel

_TAIL_TOKENS = 64  # more than any mark that a template ends a prompt with


def reply_format(body: ChatBody, model: RegisteredModel, prompt: list[int]) -> ReplyFormat | None:
    """None if the whole reply is content."""
    detection = model.prompter(body).detection
    if detection.reasoning is None and not body.offers_tools:
        return None
    prefill = body.messages[-1].text if body.continue_final_message else ""
    tail = b"".join(model.metadata.token_bytes[id] for id in prompt[-_TAIL_TOKENS - len(prefill.encode()) :])
    tools = {function.name: function.parameters for function in body.callable}
    return make_format(detection.dialect, detection.reasoning, tools, tail.decode(errors="replace"), prefill)
