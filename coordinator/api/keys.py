"""The routes that make and revoke keys, and `/me`, which says whose key a request bears."""

import asyncio
import re
import secrets
import time
from typing import Any

from fastapi import APIRouter, Request, Response
from loguru import logger

from ...comm.http import is_loopback
from ...comm.messages import BUILT_IN_RELAY
from ...comm.secrets import digest_of
from ..access import Access, Role
from ..errors import bad_request, conflict, not_found
from ..protocol.bodies import Body
from ..service.service import Service
from ..store.errors import StoreError
from ..store.keys import Key
from .http import CallerDep, Json, ServiceDep, read_body, takes

router = APIRouter(tags=["Keys"])

# Lower case only, or `Ann` and `ann` would be two users who look like one.
_NAME = re.compile(r"[a-z0-9][a-z0-9._@+-]{0,63}")
_NAME_RULE = "A name has 1 to 64 characters: a lower-case letter or a digit, then more of those or any of . _ @ + -"
_PREFIX = "tl-"  # so that a leaked key can be recognised
_NO_TOKEN = "This coordinator has no join token, so anyone can join as a worker and read prompts."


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
    await require_secrets(request, service)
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


async def require_secrets(request: Request, service: Service) -> None:
    """Call it before giving out a key or an invite, which means nothing while its holder gets further with none."""
    access: Access = request.app.state.access
    if not access.users:
        own = "with --no-tls in place of --insecure" if access.insecure else "with --host 0.0.0.0 or --public-url"
        message = "This coordinator has no operator's key, so whoever sent no key would be an operator."
        remedy = f"Restart it with one from {access.users.source}, or {own} to have it make its own."
        raise conflict(f"{message} {remedy}", "no_operator_key")

    def make_token() -> str:
        members = service.core.members.workers.values()
        far = [f"worker {each.info.id}" for each in members if not is_loopback(each.info.coordinator_address)]
        far += [f"relay {id}" for id in service.core.relays.live if id != BUILT_IN_RELAY]
        if far:
            message = f"{_NO_TOKEN} Making one now would shut out {far[0]}, which could not find it."
            remedy = f"Restart the coordinator and its workers with one from {access.workers.source}."
            raise conflict(f"{message} {remedy}", "no_join_token")
        try:
            token: str = request.app.state.make_join_token()
        except StoreError as error:
            raise conflict(f"{_NO_TOKEN} {error}", "no_join_token") from None
        return token

    if not access.workers:
        access.workers.guard_with(await service.call(make_token))
        logger.warning("Made a join token, which workers on this machine find. Others now need an invite.")


def _view(key: Key) -> dict[str, Any]:
    return {"name": key.name, "role": key.role, "created": key.created}
