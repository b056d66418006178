"""The routes that make and revoke keys, and `/me`, which says whose key a request bears."""

import asyncio
import re
import secrets
import time
from typing import Any

from fastapi import APIRouter, Request, Response
from loguru import logger

from ..access import Access, Role, digest_of
from ..errors import bad_request, conflict, not_found
from ..protocol.bodies import Body
from ..store.keys import Key
from .http import CallerDep, Json, ServiceDep, read_body, takes

router = APIRouter(tags=["Keys"])

# Lower case only, or `Ann` and `ann` would be two users who look like one.
_NAME = re.compile(r"[a-z0-9][a-z0-9._@+-]{0,63}")
_NAME_RULE = "A name has 1 to 64 characters: a lower-case letter or a digit, then more of those or any of . _ @ + -"
_PREFIX = "tl-"  # so that a leaked key can be recognised


class KeyBody(Body):
    name: str
    role: Role = "user"


@router.get("/me")
async def me(caller: CallerDep) -> Response:
    return Json({"role": "operator" if caller.is_operator else "user", "user": caller.user or None})


@router.post("/keys", status_code=201, openapi_extra=takes(KeyBody))
async def add_key(request: Request, service: ServiceDep) -> Response:
    """The key is in this answer, and is never shown again."""
    access: Access = request.app.state.access
    async with read_body(request, service.pools, KeyBody) as (_, body):
        if not _NAME.fullmatch(body.name):
            raise bad_request(f"{_NAME_RULE}.", "name")
    access.require_both("users' keys")
    secret = _PREFIX + secrets.token_hex(32)
    key = Key(body.name, body.role, digest_of(secret), time.time())

    def add() -> None:
        if service.keys.find(key.name):
            raise conflict(f"{key.name} has a key already. To replace it, revoke it first.", "key_exists")
        service.keys.add(key)
        service.signals.to_loop.send(lambda: access.users.add(key.digest, key.caller))

    await service.call(add)
    logger.info("Added the {} key {}", key.role, key.name)
    return Json(_view(key) | {"key": secret}, 201, {"Cache-Control": "no-store"})


@router.get("/keys")
async def list_keys(service: ServiceDep) -> Response:
    """The stored keys. Those from the coordinator's options have no names, and are not listed."""
    return Json({"object": "list", "data": list(map(_view, await asyncio.to_thread(service.keys.all)))})


@router.delete("/keys/{name}")
async def revoke_key(request: Request, service: ServiceDep, name: str) -> Response:
    """Ends the key's open calls, streams and waits. The user's data stays, and queued jobs and batches go on."""
    access: Access = request.app.state.access

    def revoke() -> Key:
        if (key := service.keys.find(name)) is None:
            raise not_found(f"There is no key called {name!r}. `towline keys list` shows them.", "key_not_found")
        service.keys.delete(name)
        service.signals.to_loop.send(lambda: access.users.revoke(key.digest))
        return key

    key = await service.call(revoke)
    logger.info("Revoked the {} key {}", key.role, key.name)
    return Json(_view(key) | {"revoked": True})


def _view(key: Key) -> dict[str, Any]:
    return {"name": key.name, "role": key.role, "created": key.created}
