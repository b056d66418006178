"""The routes that make, list and revoke invites."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from loguru import logger
from pydantic import Field, model_validator

from ...comm.invite import Invite
from ..access import Access
from ..cluster.invites import Invites
from ..defaults import INVITE_SECONDS, MAX_INVITE_SECONDS
from ..invite_url import Site
from ..protocol.bodies import Body
from ..store.invites import IssuedInvite
from .http import Json, ServiceDep, is_proxied, read_body, takes
from .keys import require_secrets

router = APIRouter(tags=["Invites"])


class InviteBody(Body):
    expires_in: Annotated[float, Field(gt=0, le=MAX_INVITE_SECONDS)] | None = INVITE_SECONDS  # null for never
    url: str | None = None
    pin: bool | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _keep_never(cls, data: Any, validate: Any) -> Any:
        """In other bodies null means absent."""
        body = validate(data)
        if isinstance(data, dict) and data.get("expires_in", 0) is None:
            body.expires_in = None
        return body


@router.post("/invites", status_code=201, openapi_extra=takes(InviteBody))
async def add_invite(request: Request, service: ServiceDep) -> Response:
    """The invite is in this answer, and is never shown again."""
    site: Site = request.app.state.site
    async with read_body(request, service.pools, InviteBody) as (_, body):
        where = await asyncio.to_thread(site.destination, body.url, _called(request), is_proxied(request), body.pin)
    access: Access = request.app.state.access
    notes = where.notes
    if not access.users and site.is_local(where.url):  # a trial, on a machine whose every program is an operator
        notes = [*notes, "The coordinator has no keys, so revoking keeps out no program on this machine."]
    else:
        await require_secrets(request, service)
    issued, token = await service.call(service.core.invites.issue, where.url, body.expires_in)
    logger.info("Made invite {} for {}", issued.id, issued.url)
    shown = {"invite": Invite(where.url, token, where.pin).encode(), "pin": where.pin, "notes": notes}
    return Json(_view(service.core.invites, issued, []) | shown, 201, {"Cache-Control": "no-store"})


@router.get("/invites")
async def list_invites(service: ServiceDep) -> Response:
    """Oldest first, each with the workers and relays that are in the cluster by it."""

    def read() -> list[dict[str, Any]]:
        invites, workers = service.core.invites, service.core.invites.workers()
        relays = service.core.relays.live.values()
        return [
            _view(invites, invite, workers.get(id, [])) | {"relays": [each.id for each in relays if each.invite == id]}
            for id, invite in invites.by_id.items()
        ]

    return Json({"object": "list", "data": await service.call(read)})


@router.delete("/invites/{id}")
async def revoke_invite(service: ServiceDep, id: str) -> Response:
    """Removes its workers at once, and lists them. Their jobs go to other pipelines, or wait."""
    invite, removed = await service.call(service.core.revoke_invite, id)
    logger.info("Revoked invite {}", invite.id)
    return Json(_view(service.core.invites, invite, removed))


def _called(request: Request) -> str:
    """The coordinator's URL as the caller knows it. A proxy may rewrite `Host`, but not what the page or we send."""
    headers = request.headers
    if (named := headers.get("referer") or headers.get("origin", "")).startswith("http"):
        return named.partition("?")[0]
    scheme = headers.get("x-forwarded-proto", request.scope["scheme"]).partition(",")[0]
    return f"{scheme}://{(headers.get('x-forwarded-host') or headers.get('host', '')).partition(',')[0]}"


def _view(invites: Invites, invite: IssuedInvite, workers: list[str]) -> dict[str, Any]:
    times = {"created": invite.created, "expires": invite.expires}
    state = {"expired": invites.is_expired(invite), "revoked": invite.revoked is not None}
    return {"id": invite.id, "url": invite.url, **times, **state, "workers": workers}
