"""How a chat stream opens each choice, so that the `openai` package's stream helper joins it rightly."""

from .replies import Json


class ChatOpener:
    """The helper needs choices to first appear in order, and counts the logprobs of its first chunk twice."""

    def __init__(self) -> None:
        self._opened = 0

    def parts(self, choice: Json) -> list[Json]:
        """What to send for a chunk's choice."""
        index, delta = choice["index"], choice["delta"]
        if index < self._opened:
            return [choice]
        bare = {"logprobs": None, "finish_reason": None}
        parts = [{"index": n, "delta": {"role": "assistant", "content": ""}} | bare for n in range(self._opened, index)]
        self._opened = index + 1
        opening = choice | {"delta": {"role": "assistant"} | delta}
        if choice["logprobs"] is None:
            return [*parts, opening]
        return [*parts, opening | bare, choice | {"delta": {"content": ""}}]
