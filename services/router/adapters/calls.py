"""A router's calls to its workers' `/adapters`."""

import asyncio
from typing import TypeVar

import aiohttp

from transom.proto.adapters import (
    ADAPTERS_PATH,
    PREPARE_PATH,
    AdapterEntry,
    AdapterList,
    OfferAdapters,
    PrepareAdapter,
    PreparedAdapter,
)
from transom.proto.codec import Message, decode, encode
from transom.proto.generate import Failure
from transom.services.router.fleet.health import QUICK_POLL_SECONDS, WORKER_FAULTS
from transom.services.router.fleet.members import Fleet, Member

Answer = TypeVar("Answer", bound=Message)

READ_SECONDS = 300.0
"""What a worker that still answers its polls gets for reading an adapter, which it may have to download."""


class AdapterCalls:
    def __init__(self, fleet: Fleet, session: aiohttp.ClientSession) -> None:
        self._fleet = fleet
        self._session = session

    async def prepare(self, member: Member, path: str) -> PreparedAdapter | Failure | None:
        return await self._call(member, PREPARE_PATH, PrepareAdapter(path=path), PreparedAdapter)

    async def offer(self, member: Member, *entries: AdapterEntry) -> bool:
        """Tell a worker of entries, and the fleet of what that worker then has. Returns whether it answered."""
        answer = await self._call(member, ADAPTERS_PATH, OfferAdapters(entries=entries), AdapterList)
        if not isinstance(answer, AdapterList):
            return False
        self._fleet.on_adapters(member, answer)
        return True

    async def _call(self, member: Member, path: str, message: Message, kind: type[Answer]) -> Answer | Failure | None:
        """None if the worker is lost meanwhile. Reading can take long, so the polls judge that, and not a silence."""
        call = asyncio.create_task(self._post(member.address + path, message, kind))
        try:
            async with asyncio.timeout(READ_SECONDS):
                while not call.done() and member.info is not None:
                    await asyncio.wait([call], timeout=QUICK_POLL_SECONDS)
            return call.result() if call.done() else None
        except TimeoutError:
            return Failure(reason=f"it has not finished within {READ_SECONDS:g} s")
        finally:
            call.cancel()

    async def _post(self, url: str, message: Message, kind: type[Answer]) -> Answer | Failure | None:
        timeout = aiohttp.ClientTimeout(sock_connect=self._session.timeout.sock_connect)
        try:
            async with self._session.post(
                url, data=encode(message), timeout=timeout, allow_redirects=False
            ) as response:
                answer = decode(await response.read(), kind, Failure)
        except WORKER_FAULTS:
            return None
        assert isinstance(answer, kind | Failure)
        return answer
