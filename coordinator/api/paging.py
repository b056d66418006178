"""OpenAI's shape for one page of a list."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fastapi import Response

from .http import Json

T = TypeVar("T")


def page(found: Sequence[T], limit: int, view: Callable[[T], dict[str, Any]]) -> Response:
    """`found` has one item over the limit if there are more."""
    data = [view(item) for item in found[:limit]]
    first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
    return Json({"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(found) > limit})
