"""What can be asked of a model without running it: its listing, and its tokenizer."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from ..cluster.catalog import Catalog
from ..text.bodies import Body, Name, check_body
from ..text.model import Model
from .http import Json, read_json, takes
from .service import Served

router = APIRouter(tags=["Models"])


class TokenizeBody(Body):
    model: Name | None = None
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    model: Name | None = None
    tokens: list[int]


@router.get("/v1/models")
async def list_models(service: Served) -> Response:
    catalog = service.core.catalog
    views = await service.call(lambda: [_view(model, catalog) for model in catalog.listing()])
    return Json({"object": "list", "data": views})


@router.get("/v1/models/{id:path}")
async def get_model(service: Served, id: str) -> Response:
    catalog = service.core.catalog
    return Json(await service.call(lambda: _view(catalog.require(id), catalog)))


@router.get("/tokenizer_info")
async def tokenizer_info(service: Served, model: str | None = None) -> Response:
    card = (await service.call(service.core.catalog.require, model)).card
    special = dict.fromkeys(("eos_token", "bos_token", "pad_token")) | card.special_tokens
    return Json(special | {"chat_template": card.chat_template})


@router.post("/tokenize", openapi_extra=takes(TokenizeBody))
async def tokenize(request: Request, service: Served) -> Response:
    body = check_body((await read_json(request))[1], TokenizeBody)
    model = await service.call(service.core.catalog.require, body.model)
    tokens = await asyncio.to_thread(model.encode, body.prompt, body.add_special_tokens)
    return Json({"tokens": tokens, "count": len(tokens), "max_model_len": model.card.context_limit})


@router.post("/detokenize", openapi_extra=takes(DetokenizeBody))
async def detokenize(request: Request, service: Served) -> Response:
    body = check_body((await read_json(request))[1], DetokenizeBody)
    model = await service.call(service.core.catalog.require, body.model)
    model.check_ids(body.tokens, "tokens")
    return Json({"prompt": await asyncio.to_thread(model.decode, body.tokens)})


def _view(model: Model, catalog: Catalog) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": int(model.created),
        "owned_by": "towline",
        "root": model.name,
        "system_fingerprint": model.card.fingerprint,
        "max_model_len": model.card.context_limit,
        "shares_nodes_with": catalog.sharing_nodes_with(model.name),
    }
