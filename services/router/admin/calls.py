"""What a router asks of a worker on an operator's behalf. Where that fails, each call returns why."""

import aiohttp
from pydantic import ValidationError

from transom.proto.codec import ProtocolError, decode
from transom.proto.generate import Failure
from transom.proto.reset import RESET_PATH, CacheReset
from transom.proto.workers import ROLE_PATH, RoleName, WorkerInfo
from transom.services.router.api.bodies import Json
from transom.services.router.fleet.health import WORKER_FAULTS, describe_fault


class WorkerCalls:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def info(self, address: str) -> WorkerInfo | str:
        answer = await self._call("GET", f"{address}/info")
        try:
            return answer if isinstance(answer, str) else decode(answer, WorkerInfo)
        except ProtocolError as error:
            return describe_fault(error, self._session)

    async def change_role(self, address: str, role: RoleName) -> str | None:
        answer = await self._call("POST", address + ROLE_PATH, {"role": role})
        return answer if isinstance(answer, str) else None

    async def reset_cache(self, address: str) -> CacheReset | str:
        answer = await self._call("POST", address + RESET_PATH)
        try:
            return answer if isinstance(answer, str) else CacheReset.model_validate_json(answer)
        except ValidationError:
            return "its answer is unreadable"

    async def _call(self, method: str, url: str, body: Json | None = None) -> bytes | str:
        try:
            async with self._session.request(method, url, json=body, allow_redirects=False) as response:
                content = await response.read()
        except WORKER_FAULTS as error:
            return describe_fault(error, self._session)
        if response.status == 200:
            return content
        try:
            return decode(content, Failure).reason
        except ProtocolError:
            return f"it answers with the status {response.status}"
