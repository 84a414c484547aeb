"""A worker process: a real role, scheduler and cache manager, with a model that checks what it reads."""

from support.audit import audit
from support.memory_model import MemoryModel
from transom.kvcache import CacheManager
from transom.proto.workers import WorkerInfo, WorkerStatus
from transom.services.context.role import ContextRole
from transom.services.engine.role import RoleConfig
from transom.services.engine.scheduler import Limits, Scheduler
from transom.services.engine.step import Sample
from transom.services.generation.role import GenerationRole

MODEL = {"model_type": "simulated"}
VOCAB = 1000
TIMEOUT = 2.0


def next_token(tokens, seed):
    return hash((seed, len(tokens), *tokens[-3:])) % VOCAB


class Worker:
    def __init__(self, clock, network, name, role, shape):
        self.clock, self.network, self.shape = clock, network, shape
        self.address = name.encode()
        cache = CacheManager(shape.layout, shape.pages, **shape.cache_options)
        info = WorkerInfo(
            role=role,
            address=self.address,
            max_model_len=shape.longest,
            transfer_all_blocks=False,
            model=MODEL,
            transport={},
            tokens_per_block=shape.layout.tokens_per_block,
            status=WorkerStatus(run=name),
        )
        scheduler = Scheduler(cache, Limits(shape.tokens_per_step, 16, 4, TIMEOUT))
        self.role = (ContextRole if role == "context" else GenerationRole)(
            scheduler, RoleConfig(info, VOCAB, shape.layout.page_shape[0], TIMEOUT)
        )
        self.memory = MemoryModel(shape.layout) if shape.is_tracked else None
        self.is_dead = self.is_frozen = self._is_stepping = False
        self.prefilled_tokens = 0
        self._postponed = []
        network.join(self)
        clock.every(TIMEOUT / 10, self._tick)

    def do(self, action, *arguments):
        """Run something in this process, as soon as it can."""
        if self.is_frozen:
            self._postponed.append((action, *arguments))
        elif not self.is_dead:
            action(*arguments)
            self._go_on()

    def tell(self, event):
        self.do(lambda: self.role.on_event(event, self.clock.now))

    def thaw(self):
        self.is_frozen, postponed, self._postponed = False, self._postponed, []
        for each in postponed:
            self.do(*each)

    def audit(self):
        scheduler, transfers = self.role.scheduler, self.role.transfers.values()
        held = [pair for job in transfers for pair in (job.held.values() if type(job.held) is dict else job.held)]
        audit(self.role.cache, [each.held for each in scheduler.running + scheduler.receiving], held)

    def _tick(self):
        if (self.role.transfers or self.role.scheduler.waiting) and not self.is_frozen:
            self.do(lambda: self.role.on_tick(self.clock.now))
        return not self.is_dead

    def _go_on(self):
        if not self._is_stepping and (step := self.role.next_step(self.clock.now)):
            self._is_stepping = True
            seconds = self.shape.step_seconds(sum(end - start for _, start, end in step.chunks))
            # The tables as they are now: the sequence may be cancelled while its step runs.
            work = [(self.memory.view_of(each.held), start, end) for each, start, end in step.chunks if self.memory]
            self.clock.after(seconds, self.do, self._end_step, step, work, seconds)
        for action in self.role.take_actions():
            self.network.perform(self, action)

    def _end_step(self, step, work, seconds):
        if self.memory:
            self.memory.make(step.moves)
            for chunk in work:
                self.memory.run(*chunk)
        for sequence, start, end in step.chunks:
            prompt_end = sequence.prompt_length - 1 if sequence.sampling else end
            self.prefilled_tokens += max(0, min(end, prompt_end) - start)
        samples = [
            Sample(
                draw.tokens[draw.position]
                if draw.position < len(draw.tokens)
                else next_token(draw.tokens, draw.sampling.seed),
                -1.0,
                (),
            )
            for draw in step.draws
        ]
        self._is_stepping = False
        self.role.costs.on_step(step, seconds)
        self.role.on_step(step, samples, self.clock.now)
