"""The routes that need no pipeline: the list of models, and their tokenizers."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from ..cluster.catalog import Catalog
from ..errors import bad_request
from ..protocol.bodies import Body, Items, Name
from ..protocol.model import LONG_TOKEN, MAX_TOKENIZED, RegisteredModel
from ..service.service import Service
from .http import Json, ServiceDep, read_body, spooled_json, takes

router = APIRouter(tags=["Models"])

MAX_DETOKENIZED = 1 << 18  # tokens in one call, unless the model's context has more
MAX_DETOKENIZED_BYTES = 4 << 20


class TokenizeBody(Body):
    model: Name | None = None
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    model: Name | None = None
    tokens: Items[int]


@router.get("/v1/models")
async def list_models(service: ServiceDep) -> Response:
    return Json({"object": "list", "data": await _views(service, service.core.catalog.listing)})


@router.get("/v1/models/{id:path}")
async def get_model(service: ServiceDep, id: str) -> Response:
    return Json((await _views(service, lambda: [service.core.catalog.require(id)]))[0])


@router.get("/tokenizer_info")
async def tokenizer_info(service: ServiceDep, model: str | None = None) -> Response:
    metadata = (await service.call(service.core.catalog.require, model)).metadata
    special = dict.fromkeys(("eos_token", "bos_token", "pad_token")) | metadata.special_tokens
    return Json(special | {"chat_template": metadata.chat_template})


@router.post("/tokenize", openapi_extra=takes(TokenizeBody))
async def tokenize(request: Request, service: ServiceDep) -> Response:
    async with read_body(request, service.pools, TokenizeBody) as (raw, body):
        model = await service.call(service.core.catalog.require, body.model)
        return await service.pools.run(len(raw), _tokenize, model, body)


@router.post("/detokenize", openapi_extra=takes(DetokenizeBody))
async def detokenize(request: Request, service: ServiceDep) -> Response:
    async with read_body(request, service.pools, DetokenizeBody) as (raw, body):
        model = await service.call(service.core.catalog.require, body.model)
        return await service.pools.run(len(raw), _detokenize, model, body.tokens)


def _tokenize(model: RegisteredModel, body: TokenizeBody) -> Response:
    context = model.metadata.context_limit
    limit = max(context, MAX_TOKENIZED)
    tokens = model.encode(body.prompt, body.add_special_tokens, limit)
    return spooled_json({"tokens": tokens, "count": len(tokens), "max_model_len": context})


def _detokenize(model: RegisteredModel, tokens: list[int]) -> Response:
    metadata = model.metadata
    if len(tokens) > (limit := max(metadata.context_limit, MAX_DETOKENIZED)):
        raise bad_request(f"`tokens` can hold {limit:,} ids at most. Send them in parts.", "tokens")
    model.check_ids(tokens, "tokens")
    limit = max(MAX_DETOKENIZED_BYTES, LONG_TOKEN * metadata.context_limit)
    if sum(len(metadata.token_bytes[id]) for id in tokens) > limit:
        raise bad_request(f"The text of `tokens` can be {limit:,} bytes at most. Send them in parts.", "tokens")
    return spooled_json({"prompt": model.decode(tokens)})


async def _views(service: Service, find: Callable[[], Iterable[RegisteredModel]]) -> list[dict[str, Any]]:
    found = await service.call(lambda: [(model, _view(model, service.core.catalog)) for model in find()])
    # Finding a dialect compiles a template, which the core's thread has no time for.
    return await service.pools.run(0, lambda: [view | _parsers(model) for model, view in found])


def _parsers(model: RegisteredModel) -> dict[str, str | None]:
    return {"tool_parser": model.tool_parser, "reasoning_parser": model.reasoning_parser}


def _view(model: RegisteredModel, catalog: Catalog) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": int(model.created),
        "owned_by": "towline",
        "root": model.name,
        "system_fingerprint": model.metadata.fingerprint,
        "served": catalog.is_served(model),
        "max_model_len": model.metadata.context_limit,
        "recommended_sampling": msgspec.to_builtins(model.metadata.recommended),
        "shares_nodes_with": catalog.sharing_nodes_with(model.name),
    }
