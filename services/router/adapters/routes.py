"""vLLM's routes for loading and unloading an adapter."""

from typing import ClassVar

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

from transom.proto.adapters import AdapterName, AdapterPath
from transom.services.router.adapters.changes import Load, Unload
from transom.services.router.adapters.keeper import Keeper
from transom.services.router.api.bodies import Closed
from transom.services.router.api.frontend import Frontend
from transom.services.router.api.openapi import PostRoute
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.served_model import ServedModel

LOAD_PATH = "/v1/load_lora_adapter"
UNLOAD_PATH = "/v1/unload_lora_adapter"


class LoadAdapterBody(Closed):
    """Loads a LoRA adapter on all workers, each of which reads `lora_path` on its own machine."""

    neutral_values: ClassVar[dict[str, tuple[object, ...]]] = {"is_3d_lora_weight": (False,)}

    lora_name: AdapterName
    lora_path: AdapterPath
    load_inplace: bool = False


class UnloadAdapterBody(Closed):
    """Unloads a LoRA adapter. Replies that use it run to their end."""

    without_effect: ClassVar[tuple[str, ...]] = ("lora_int_id", "lora_path")

    lora_name: AdapterName


def read_load(body: LoadAdapterBody, model: ServedModel) -> Load:
    if body.lora_name == model.name:
        raise ApiError(400, f"lora_name: {model.name!r} is the name of the base model", "lora_name")
    return Load(body.lora_name, body.lora_path, may_replace=body.load_inplace)


def read_unload(body: UnloadAdapterBody, _: ServedModel) -> Unload:
    return Unload(body.lora_name)


class AdapterRoutes:
    """The handlers' names appear in `/openapi.json`."""

    def __init__(self, frontend: Frontend, keeper: Keeper) -> None:
        self._frontend = frontend
        self._keeper = keeper

    def post_routes(self) -> dict[str, PostRoute]:
        return {
            LOAD_PATH: PostRoute(self.load_lora_adapter, LoadAdapterBody),
            UNLOAD_PATH: PostRoute(self.unload_lora_adapter, UnloadAdapterBody),
        }

    async def load_lora_adapter(self, request: Request) -> Response:
        return await self._answer(await self._frontend.preprocess(request, LoadAdapterBody, read_load), "added")

    async def unload_lora_adapter(self, request: Request) -> Response:
        return await self._answer(await self._frontend.preprocess(request, UnloadAdapterBody, read_unload), "removed")

    async def _answer(self, change: Load | Unload, outcome: str) -> Response:
        refusal = await self._keeper.change(change)
        if refusal:
            raise refusal
        # Scripts that were written for vLLM look for these words.
        return PlainTextResponse(f"Success: LoRA adapter '{change.name}' {outcome} successfully.")
