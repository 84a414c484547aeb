"""A worker with all its ranks: the real step loop, engine and role, with a model that checks what it reads."""

from collections import Counter, defaultdict
from math import inf

from simulation.device import VOCAB, Device
from simulation.drafts import DraftingDevice
from simulation.memory import ZEROS, memories_of
from simulation.precision import types_between
from simulation.releases import as_earlier_release, check_readable
from simulation.store import StoreDriver
from support.audit import audit
from support.suspension import start, suspend
from transom.kvcache import CacheManager
from transom.proto.transfer import RequestInfo
from transom.proto.workers import WorkerInfo, WorkerStatus, transport_settings
from transom.services.engine.engine import Engine, EngineConfig
from transom.services.engine.loop import StepLoop
from transom.services.engine.scheduling.limits import Limits
from transom.services.engine.scheduling.scheduler import Scheduler
from transom.services.engine.sequence import State
from transom.services.engine.tiles import ImageSupport
from transom.services.generation.outlet import SingleStreamOutlet
from transom.services.generation.validation import check_request
from transom.services.models.adapters.adapter import Adapter
from transom.services.worker.roles import Roles
from transom.transceiver.link import MessageReceived, SendMessage

MODEL = {"model_type": "simulated"}
TIMEOUT = 2.0
TRANSFER_IDS_APART = 1 << 20


class Worker:
    def __init__(self, clock, network, name, role, shape, pacer=None):
        self.clock, self.network, self.shape = clock, network, shape
        sharding = shape.layout.sharding
        self.address = name.encode()
        self.addresses = (self.address, *(f"{name} rank {rank}".encode() for rank in range(1, sharding.ranks)))
        drafter = shape.drafter
        speculates = drafter is not None and (role == "generation" or shape.can_change_role)
        cache = CacheManager(shape.layout, shape.pages, speculates=speculates, **shape.cache_options)
        precision = shape.choose_precision()
        info = WorkerInfo(
            role=role,
            address=self.address,
            max_model_len=shape.longest,
            transfer_all_blocks=False,
            model=MODEL,
            transport=transport_settings({}, precision.pool, sharding.announcement),
            transfer_dtype=precision.link,
            tokens_per_block=shape.layout.tokens_per_block,
            other_ranks=self.addresses[1:],
            status=WorkerStatus(run=name),
            drafter=drafter and drafter.info,
            why_role_is_fixed="" if shape.can_change_role else "it has --fixed-role",
        )
        limits = Limits(shape.tokens_per_step, shape.sequences, shape.transfers, TIMEOUT)
        is_indivisible = shape.vision is not None and shape.vision.is_bidirectional
        limits = limits._replace(has_indivisible_tiles=is_indivisible, tiles_per_step=shape.tiles_per_step)
        limits = limits._replace(draft_rows=drafter.draft_rows if drafter else 0, adapters=shape.adapter_slots)
        scheduler = Scheduler(cache, limits)
        for digest in shape.adapters:
            scheduler.adapters.add(Adapter(digest, updates={}))
        # Here a row has the same size in every type.
        narrow_row_bytes = tuple(
            dict.fromkeys(group.narrow_formats, group.page_shape[-1] * group.item_bytes)
            for group in shape.layout.groups
        )
        images = shape.vision and ImageSupport(shape.vision, shape.longest)
        config = EngineConfig(info, VOCAB, TIMEOUT, narrow_row_bytes, images, drafter and drafter.speculation)
        self.engine = Engine(scheduler, config, first_transfer_id=1 + TRANSFER_IDS_APART * len(network.workers))
        self.roles = Roles(self.engine)
        if shape.is_earlier_release:
            self.engine.info = as_earlier_release(self.engine.info)
        self.loop = StepLoop(self.engine, self, step_timeout_seconds=inf, pacer=pacer)
        self.engine.tick_after = lambda seconds: clock.after(seconds, self.do, self.loop.on_tick)
        if shape.store:
            self.engine.use_store(StoreDriver(shape.store, self))
        self.memories = memories_of(shape.layout, precision.pool, info.drafter) if shape.is_tracked else []
        self.is_dead = self.is_frozen = self.is_draining = False
        self.is_listening = True
        """One that drains soon stops taking connections."""
        self.has_lost_a_rank = False
        """No step ends any more, and the other ranks have yet to notice."""
        parts = (scheduler, limits, self.memories, self._allowed_types)
        self.device = DraftingDevice(*parts, drafter, clock.random) if drafter else Device(*parts)
        self._streams = {}
        self._asked = defaultdict(set)
        """By sequence, the addresses of the context workers that it has asked."""
        self._is_woken = self._is_stepping = False
        self._busy_stages = set()
        self._finished_steps = Counter()
        """By stage."""
        self._is_sampling_due = False
        self._postponed = []
        self.before_step = lambda step: None
        self.before_action = lambda action: None
        self._running_loop = start(self.loop)
        network.join(self)
        clock.every(self.loop.tick_seconds, self._tick)

    def do(self, action, *arguments):
        """Run something in this process, as soon as it can."""
        if self.is_frozen:
            self._postponed.append((action, *arguments))
        elif not self.is_dead:
            action(*arguments)
            if not self._is_stepping:
                self._running_loop.send(None)

    def tell(self, event):
        if self.shape.is_earlier_release and isinstance(event, MessageReceived):
            check_readable(event.message)
        self.do(self.loop.on_link_events, [event])

    def submit(self, request, emit):
        if self.shape.is_earlier_release:
            check_readable(request)
        check_request(request, self.engine.config)
        stream = self.roles.generator.submit(request, SingleStreamOutlet(emit), 0, self.clock.now)
        self._streams[stream.sequence] = stream
        self.loop.notify()
        return stream

    def end(self, stream):
        self.roles.generator.end(stream)
        self.loop.notify()

    def offer(self, stream):
        """The router has sent a MoveStream."""
        self.roles.generator.offers.offer(stream, "asked")
        self.loop.notify()

    def change_role(self, role):
        self.roles.change(role)
        self.loop.notify()

    def drain(self):
        self.is_draining = True
        self.roles.drain()
        self.loop.notify()

    def preempt(self, stream):
        """As admission may at any time, for a trial."""
        if stream.sequence.state is State.RUNNING:
            self.engine.scheduler.preempt(stream.sequence)
            self.loop.notify()

    def reset_cache(self):
        self.engine.cache.reset()
        self.loop.notify()

    @property
    def has_work(self):
        return bool(self.engine.open_transfers or self.engine.scheduler.running or self.engine.scheduler.waiting)

    def thaw(self):
        self.is_frozen, postponed, self._postponed = False, self._postponed, []
        for each in postponed:
            self.do(*each)

    def audit(self):
        transfers = [each for role in self.engine._roles for each in role.open_transfers.values()]
        in_flight = [block for each in transfers for block in each.held_blocks]
        scheduler = self.engine.scheduler
        audit(self.engine.cache, [each.allocated for each in scheduler.running + scheduler.receiving], in_flight)

    def _allowed_types(self, sequence):
        """Those of the context worker that has prefilled it, or else of any that has not failed it."""
        info = self.engine.info
        stream = self._streams.get(sequence)
        if stream and stream.request.source:
            return _types_after_move(info, stream.request.source)
        contexts = stream.request.contexts if stream else ()
        if stream and stream.transfer:
            contexts = [each for each in contexts if each.address == stream.transfer.route.peer]
        else:
            contexts = [each for each in contexts if each.address not in self._asked[sequence]]
        zeros = {ZEROS for each in contexts if each.drafter != info.drafter}
        return {info.kv_cache_dtype}.union(zeros, *(types_between(info, each) for each in contexts))

    def _tick(self):
        if not self.is_frozen:
            self.do(self.loop.on_tick)
        return not self.is_dead

    # The step loop's runtime

    def now(self):
        return self.clock.now

    def wake(self):
        self._is_woken = True

    async def until_woken(self):
        while not self._is_woken:
            await suspend()
        self._is_woken = False

    def perform(self, actions):
        for action in actions:
            if isinstance(action, SendMessage) and isinstance(action.message, RequestInfo):
                self._asked[self.roles.generator.open_transfers[action.route].stream.sequence].add(action.route.peer)
            self.before_action(action)
            self.network.perform(self, action)

    def launch_forward(self, step):
        self.device.queue(step)
        self.before_step(step)
        self._start_stages()

    async def launch_sampling(self, step):
        self._is_stepping = self._is_sampling_due = True
        began_at = self.clock.now
        self._start_stages()
        await suspend()
        return self.device.run_oldest(self.clock.now - began_at)

    # The stages, each of which does a step's work at the very end of its time

    def _start_stages(self):
        last_stage = self.device.stages - 1
        for stage in range(self.device.stages):
            step = self.device.next_step_of(stage)
            if step is None or stage in self._busy_stages or (stage == last_stage and not self._is_sampling_due):
                continue
            self._busy_stages.add(stage)
            self.clock.after(self.seconds_of(step) / self.device.stages, self.do, self._finish_stage, stage)

    def seconds_of(self, step):
        return self.shape.step_seconds(step.tokens)

    def _finish_stage(self, stage):
        if self.has_lost_a_rank:
            return
        self._busy_stages.remove(stage)
        if stage == self.device.stages - 1:
            self._is_stepping = self._is_sampling_due = False
            return
        self.device.run_stage(stage)
        self.clock.after(self.clock.latency(), self.do, self.loop.on_stage_finished, stage, self._finished_steps[stage])
        self._finished_steps[stage] += 1
        self._start_stages()


def _types_after_move(target, source):
    """Those that the source has put up with, which its own device has checked."""
    lacks_draft = source.path.lacks_draft or source.worker.drafter != target.drafter
    return {source.path.sender, source.path.link, source.path.receiver, *[ZEROS] * lacks_draft}
