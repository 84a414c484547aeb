"""How the heads of a worker's machines meet, in any order, before any rank has started.

Each calls machine 0 at --master-addr, and says who it is. Machine 0 compares their settings with its own, and tells
them who is still missing. Once all have come it sends them the roster, by which they connect the wires.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from transom import TransomError
from transom.proto.codec import Message
from transom.proto.identity import difference
from transom.services.engine.execution.rendezvous import StoreAddress
from transom.services.engine.options import WorkerOptions
from transom.services.engine.ranks import network
from transom.services.engine.ranks.calls import ANSWER_SECONDS, CALL_ERRORS, answer_calls, call, receive, send
from transom.services.engine.ranks.wires import Processes, Wire
from transom.services.server.sockets import listen, os_error_text, url_of

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 0.5
_REMINDER_SECONDS = 30.0
_WIRING_SECONDS = 60.0


class Contact(Message):
    host: str
    port: int
    """Where it answers the calls that become wires."""
    replica_urls: tuple[str, ...]


class Arrival(Message):
    node_rank: int
    settings: dict[str, str]
    machine: Contact


class Missing(Message):
    node_ranks: tuple[int, ...]


class Refusal(Message):
    reason: str


class Roster(Message):
    machines: tuple[Contact, ...]
    store_port: int
    is_port_private: bool
    """Whether the worker's port, which is on machine 0, is open only on loopback."""


class WireCall(Message):
    index: int
    """In `Processes.wires`."""


class Met(NamedTuple):
    host: str
    """This machine's address."""
    is_port_private: bool
    store: StoreAddress
    replica_urls: tuple[str, ...]
    wires: dict[Wire, socket.socket]
    """Those between this machine and others."""


class Meeting:
    """`open_replica_ports` is given this machine's address once that is known, and returns its replicas' listeners."""

    def __init__(
        self,
        options: WorkerOptions,
        settings: dict[str, str],
        secret: bytes,
        is_port_private: bool,
        open_replica_ports: Callable[[str], list[socket.socket]],
    ) -> None:
        self._options = options
        self._settings = settings
        self._secret = secret
        self._is_port_private = is_port_private
        self._open_replica_ports = open_replica_ports
        self._master = f"{options.master_addr} port {options.master_port}"
        self._arrivals: dict[int, tuple[socket.socket, Arrival]] = {}
        self._awaited = ""
        self._remind_at = 0.0

    def attend(self) -> Met:
        """Wait for as long as it takes. No thread is left running, so the caller may then fork."""
        with ExitStack() as self._cleanup:
            return asyncio.run(self._host() if self._options.node_rank == 0 else self._visit())

    async def _host(self) -> Met:
        with network.listen_as_master(self._options.master_addr, self._options.master_port) as master:
            await self._wait_for_arrivals(master)
        connections, arrivals = zip(*(self._arrivals[number] for number in sorted(self._arrivals)), strict=True)
        own = self._open_ports(network.own_host(connections[0]))
        store_listener = listen(own.host, 0)
        machines = (own, *(arrival.machine for arrival in arrivals))
        store_port = store_listener.getsockname()[1]
        roster = Roster(machines=machines, store_port=store_port, is_port_private=self._is_port_private)
        await self._tell_all(roster)
        return await self._connect(roster, store_listener.detach())

    async def _wait_for_arrivals(self, master: socket.socket) -> None:
        callers: asyncio.Queue[tuple[socket.socket, Arrival]] = asyncio.Queue()
        answering = asyncio.create_task(answer_calls(master, self._secret, Arrival, lambda *c: callers.put_nowait(c)))
        try:
            while missing := self._missing():
                self._say_waiting_for(f"{_machines(missing)} to call {self._master}")
                with suppress(TimeoutError):
                    await self._admit(*await asyncio.wait_for(callers.get(), _REPEAT_SECONDS))
                await self._tell_all(Missing(node_ranks=self._missing()))
        finally:
            answering.cancel()
            await asyncio.wait([answering])

    def _missing(self) -> tuple[int, ...]:
        return tuple(number for number in range(1, self._options.nnodes) if number not in self._arrivals)

    async def _admit(self, connection: socket.socket, arrival: Arrival) -> None:
        self._cleanup.enter_context(connection)
        number = arrival.node_rank
        # The newcomer is kept, since the other may be what is left of a machine that has been restarted.
        if number in self._arrivals:
            earlier, first = self._arrivals[number]
            reason = f"the machines at {first.machine.host} and {arrival.machine.host} both have --node-rank {number}"
            log.warning("%s; the later one is taken", reason)
            with earlier, suppress(OSError):
                await send(earlier, Refusal(reason=reason))
        self._arrivals[number] = (connection, arrival)
        fault = difference(self._settings, arrival.settings)
        if fault:
            reason = f"machine {number} differs from machine 0: its {fault}"
            await self._tell_all(Refusal(reason=reason))
            raise TransomError(reason)

    async def _tell_all(self, message: Message) -> None:
        for number, (connection, _) in list(self._arrivals.items()):
            try:
                await send(connection, message)
            except OSError:
                connection.close()
                del self._arrivals[number]

    async def _visit(self) -> Met:
        while True:
            try:
                roster = await self._wait_for_roster()
            except (*CALL_ERRORS, UnicodeError) as error:
                self._say_waiting_for(f"machine 0 at {self._master} ({os_error_text(error) or 'it is silent'})")
                self._cleanup.close()
                await asyncio.sleep(_REPEAT_SECONDS)
            else:
                return await self._connect(roster, None)

    async def _wait_for_roster(self) -> Roster:
        options = self._options
        connection = self._cleanup.enter_context(await call(options.master_addr, options.master_port, self._secret))
        own = self._open_ports(network.own_host(connection))
        await send(connection, Arrival(node_rank=options.node_rank, settings=self._settings, machine=own))
        while True:
            async with asyncio.timeout(ANSWER_SECONDS):
                news: Message = await receive(connection, Missing, Refusal, Roster)
            match news:
                case Roster():
                    return news
                case Refusal():
                    raise TransomError(news.reason)
                case Missing() if news.node_ranks:
                    self._say_waiting_for(f"{_machines(news.node_ranks)} to call {self._master}")

    def _open_ports(self, host: str) -> Contact:
        self._wire_listener = self._cleanup.enter_context(listen(host, 0))
        urls = tuple(map(url_of, self._open_replica_ports(host)))
        return Contact(host=host, port=self._wire_listener.getsockname()[1], replica_urls=urls)

    async def _connect(self, roster: Roster, store_listener: int | None) -> Met:
        """Of the two machines of each wire, the one with the higher number calls."""
        processes = Processes(self._options)
        own = self._options.node_rank
        wires = processes.wires()
        to_call, to_answer = {}, {}
        for index, wire in enumerate(wires):
            lower, higher = sorted(map(processes.machine_of, (wire.one, wire.other)))
            if lower < higher == own:
                to_call[index] = lower
            elif own == lower < higher:
                to_answer[index] = higher

        connected = {}
        callers: asyncio.Queue[tuple[socket.socket, WireCall]] = asyncio.Queue()
        answering = answer_calls(self._wire_listener, self._secret, WireCall, lambda *c: callers.put_nowait(c))
        answering_task = asyncio.create_task(answering)
        try:
            for index, number in to_call.items():
                connected[wires[index]] = await self._call_for_wire(index, number, roster.machines[number])
            while to_answer:
                connection, wire_call = await asyncio.wait_for(callers.get(), _WIRING_SECONDS)
                connected[wires[wire_call.index]] = connection
                del to_answer[wire_call.index]
        except TimeoutError:
            absent = _machines(tuple(sorted(set(to_answer.values()))))
            raise TransomError(f"{absent} came to the meeting, but did not connect to machine {own}") from None
        finally:
            answering_task.cancel()

        log.info("all %d machines have met", len(roster.machines))
        store = StoreAddress(roster.machines[0].host, roster.store_port, store_listener)
        urls = tuple(url for machine in roster.machines for url in machine.replica_urls)
        return Met(roster.machines[own].host, roster.is_port_private, store, urls, connected)

    async def _call_for_wire(self, index: int, number: int, machine: Contact) -> socket.socket:
        try:
            connection = await call(machine.host, machine.port, self._secret)
            await send(connection, WireCall(index=index))
        except CALL_ERRORS as error:
            cause = os_error_text(error) or "it is silent"
            raise TransomError(
                f"cannot reach machine {number} at {machine.host} port {machine.port} ({cause}); "
                "a worker's machines must reach each other on every TCP port"
            ) from None
        return connection

    def _say_waiting_for(self, awaited: str) -> None:
        now = time.monotonic()
        if awaited != self._awaited or now >= self._remind_at:
            log.info("waiting for %s", awaited)
            self._awaited = awaited
            self._remind_at = now + _REMINDER_SECONDS


def _machines(numbers: tuple[int, ...]) -> str:
    return f"machine {numbers[0]}" if len(numbers) == 1 else f"machines {', '.join(map(str, numbers))}"
