"""/v1/models."""

import time
from collections.abc import Callable, Sequence

from fastapi import APIRouter, Response

from headlong.server.body import Json
from headlong.server.errors import UnknownModelError
from headlong.server.responses import JsonResponse


def describe_model(names: Sequence[str], adapters: Sequence[str], root: str, context: int | None) -> list[Json]:
    """A card for each of its names and adapters. `context` is unknown until the model has been loaded."""
    shared = {"object": "model", "owned_by": "headlong", "root": root} | ({"max_model_len": context} if context else {})
    return [{"id": name, "parent": None if name in names else names[0], **shared} for name in (*names, *adapters)]


def create_router(list_cards: Callable[[], list[Json]]) -> APIRouter:
    router, created = APIRouter(prefix="/v1/models"), {"created": int(time.time())}

    @router.get("")
    async def list_models() -> Response:
        return JsonResponse({"object": "list", "data": [card | created for card in list_cards()]})

    @router.get("/{name:path}")
    async def retrieve_model(name: str) -> Response:
        if (card := next((card for card in list_cards() if card["id"] == name), None)) is None:
            raise UnknownModelError(f"the model {name[:200]!r} is not served here; /v1/models lists those that are")
        return JsonResponse(card | created)

    return router
