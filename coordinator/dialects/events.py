"""What the parser finds in a reply."""

from msgspec import Struct


class Reasoning(Struct, frozen=True):
    text: str


class Content(Struct, frozen=True):
    text: str


class Call(Struct, frozen=True):
    """A whole call. No part of one is given out before it has closed, since it may yet turn out to be text."""

    name: str
    arguments: str  # a JSON object


Event = Reasoning | Content | Call
