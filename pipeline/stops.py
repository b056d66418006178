"""Stop strings, matched on bytes so that it does not matter where tokens or characters end."""

from ..comm.messages import Token


class StopFilter:
    """Holds back whole tokens while they may be part of a stop. What it lets through needs no further look."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = [stop.encode() for stop in stops]
        self._held: list[tuple[Token, int]] = []  # with the number of its bytes
        self._text = b""  # of the held tokens

    def push(self, token: Token, text: bytes) -> None:
        self._held.append((token, len(text)))
        self._text += text

    def cut(self) -> tuple[list[Token], int] | None:
        """If the newest token completes a stop: the tokens that start before it, and the bytes to trim off the last."""
        old = len(self._text) - self._held[-1][1]
        found = [at for stop in self._stops if (at := self._text.find(stop, max(0, old - len(stop) + 1))) >= 0]
        if not found:
            return None
        tokens: list[Token] = []
        left = min(found)
        for token, length in self._held:
            if left <= 0:
                break
            tokens.append(token)
            left -= length
        return tokens, -left

    def release(self) -> list[Token]:
        """The tokens that no stop can reach any more."""
        text = self._text
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return self._take(next(starts, len(text)))

    def flush(self) -> list[Token]:
        return self._take(len(self._text))

    def _take(self, length: int) -> list[Token]:
        tokens: list[Token] = []
        while self._held and self._held[0][1] <= length:
            token, size = self._held.pop(0)
            tokens.append(token)
            self._text = self._text[size:]
            length -= size
        return tokens
