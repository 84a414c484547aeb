"""Takes a router's request from its bytes to a running stream, whichever route it came by."""

import time
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

from transom.proto.codec import decode
from transom.proto.generate import GenerateRequest
from transom.proto.images import Tile
from transom.proto.tokens import token_buffer
from transom.services.engine.engine import EngineConfig
from transom.services.engine.loop import StepLoop
from transom.services.engine.scheduling.adapter_slots import AdapterSlots
from transom.services.generation.constrained import ConstrainedStream
from transom.services.generation.generator import TokenGenerator
from transom.services.generation.grammars.matcher import Matcher
from transom.services.generation.grammars.pool import GrammarPool
from transom.services.generation.outlet import Outlet
from transom.services.generation.stream import Stream
from transom.services.generation.validation import check_request, find_adapter
from transom.services.models.adapters.adapter import Adapter

OpenTiles = WeakValueDictionary[tuple[int, bytes], Tile]
"""Those of open streams, by start and digest. Each choice of a request brings a copy, and only one is kept."""


class StreamHandle(Protocol):
    """What a route can do with a stream that it has submitted. It then notifies the loop."""

    def end(self) -> None:
        """Stop it at whatever stage it is in. Calling this again does nothing."""

    def offer(self) -> None:
        """Have it offered for moving, as soon as it decodes."""


class _PlainHandle(NamedTuple):
    generator: TokenGenerator
    stream: Stream

    def end(self) -> None:
        self.generator.end(self.stream)

    def offer(self) -> None:
        self.generator.offers.offer(self.stream, "asked")


class Opening(NamedTuple):
    """A request that has been checked. It must be either submitted or abandoned."""

    request: GenerateRequest
    matcher: Matcher | None = None
    adapter: Adapter | None = None
    """The request keeps it from here on, even if it is unloaded."""

    async def until_ready(self) -> None:
        """Wait for its grammar, if it has one. Raises RejectedError."""
        if self.matcher is not None:
            await self.matcher.until_ready()

    def submit(self, generator: TokenGenerator, loop: StepLoop, outlet: Outlet, stream_id: int) -> StreamHandle:
        """Start the stream; the caller then notifies the loop. If its grammar is refused only now, `outlet` is told."""
        if self.matcher is not None:
            return ConstrainedStream(generator, loop, self.request, self.matcher, outlet, stream_id, self.adapter)
        stream = generator.submit(self.request, outlet, stream_id, time.monotonic(), adapter=self.adapter)
        return _PlainHandle(generator, stream)

    def abandon(self) -> None:
        if self.matcher is not None:
            self.matcher.close()


def read_request(
    config: EngineConfig, adapters: AdapterSlots, grammars: GrammarPool, open_tiles: OpenTiles, data: bytes
) -> Opening:
    """Decode and check a request, and start to compile its grammar. Raises ProtocolError or RejectedError."""
    request = decode(data, GenerateRequest)
    check_request(request, config)
    adapter = find_adapter(request, adapters)
    if request.tiles:
        tiles = tuple(open_tiles.setdefault((tile.start, tile.digest), tile) for tile in request.tiles)
        request = request.model_copy(update={"tiles": tiles})
    if request.grammar is None:
        return Opening(request, adapter=adapter)
    matcher = grammars.open(request.grammar, token_buffer(request.generated), request.is_grammar_optional)
    # Each choice brings a copy of the text, which is no longer needed.
    return Opening(request.model_copy(update={"grammar": None}), matcher, adapter)
