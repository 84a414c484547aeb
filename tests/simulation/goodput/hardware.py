"""Workers that take as long as a dense model of 32B parameters would on one A100 of 80 GB each, by a roofline."""

from collections import defaultdict

from simulation.clock import Clock
from simulation.network import Network
from simulation.world import Shape, World
from transom.kvcache import Layout
from transom.transceiver import link
from transom.transceiver.cache_specs import KvSpec
from transom.transceiver.sharding import Sharding

PARAMETERS = 32.5e9
LAYERS, HIDDEN_SIZE, KV_HEADS, HEAD_SIZE = 64, 5120, 8, 128
KV_BYTES_PER_TOKEN = LAYERS * 2 * KV_HEADS * HEAD_SIZE * 2
POOL_TOKENS = (10 << 30) // KV_BYTES_PER_TOKEN
TOKENS_PER_BLOCK = 64
# What kernels reach of the card's 312 TFLOPS and 2 TB/s, and of a link of 200 Gb/s.
FLOPS, MEMORY_BYTES_PER_SECOND, LINK_BYTES_PER_SECOND = 200e12, 1.7e12, 20e9
STEP_OVERHEAD_SECONDS = 0.002


def seconds_of(step):
    """Decodes and prefills share one reading of the weights, so a short chunk rides along with a batch for free."""
    if not step.tokens:
        return 0.0
    decodes = step.tokens - step.prefill_tokens
    matrices = max(2 * PARAMETERS / MEMORY_BYTES_PER_SECOND, 2 * PARAMETERS * step.tokens / FLOPS)
    decode_attention = int(step.sampled.positions[:decodes].sum()) * KV_BYTES_PER_TOKEN / MEMORY_BYTES_PER_SECOND
    attended_pairs = sum((chunk.end**2 - chunk.start**2) / 2 for chunk in step.chunks)
    prefill_attention = 4 * LAYERS * HIDDEN_SIZE * attended_pairs / FLOPS
    return STEP_OVERHEAD_SECONDS + matrices + decode_attention + prefill_attention


class CalmClock(Clock):
    """No message is ever held up for long."""

    def latency(self):
        return 0.0002


class MeteredNetwork(Network):
    """Pages wait their turn at the sender's link, and at the receiver's."""

    def __init__(self, clock):
        super().__init__(clock, loss_rate=0.0)
        self._busy_until = defaultdict(float)

    def perform(self, worker, action):
        if not isinstance(action, link.SendPages):
            return super().perform(worker, action)
        ends = (worker.address, "out"), (action.route.peer, "in")
        blocks = sum(len(span.numbers) for span in action.spans)
        starts_at = max(self.clock.now, *(self._busy_until[end] for end in ends))
        ends_at = starts_at + blocks * TOKENS_PER_BLOCK * KV_BYTES_PER_TOKEN / LINK_BYTES_PER_SECOND
        self._busy_until |= dict.fromkeys(ends, ends_at)
        self.clock.after(ends_at - self.clock.now, super().perform, worker, action)


class TimedWorld(World):
    """Its router and its workers have their default options, but for a step's budget of tokens."""

    def __init__(self, seed, contexts, generations, tokens_per_step):
        # Here one layer stands for all, and so one page is one block.
        layout = Layout.for_sharding([KvSpec(1, 1)], Sharding(1, TOKENS_PER_BLOCK), 2)
        options = {"is_tracked": False, "sequences": 256, "transfers": 32, "can_change_role": True}
        shape = Shape(layout, POOL_TOKENS // TOKENS_PER_BLOCK, 8192, tokens_per_step, None, {}, **options)
        super().__init__(CalmClock(seed), shape, contexts, generations, "cache", "auto")

    def start(self, member):
        if not self.workers:
            self.network = MeteredNetwork(self.clock)
        super().start(member)
        self.workers[member].seconds_of = seconds_of
