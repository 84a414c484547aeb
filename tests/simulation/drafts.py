"""Speculation in the random fleets: the drafters that workers pick, and the device of a worker that has one."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simulation.device import VOCAB, Device, next_token, samples_of
from simulation.models import FULL
from transom.kvcache import Layout
from transom.proto.workers import DrafterInfo
from transom.services.engine.speculation.config import SpeculativeConfig
from transom.services.engine.speculation.policy import StepCosts
from transom.services.engine.speculation.speculator import Speculation
from transom.services.engine.step import NO_DRAFT, StepResult, Verdicts
from transom.transceiver.cache_specs import KvSpec

KINDS = [
    SpeculativeConfig(method="ngram"),
    SpeculativeConfig(method="mtp"),
    SpeculativeConfig(method="eagle3", model="head"),
    SpeculativeConfig(method="draft_model", model="small"),
    SpeculativeConfig(method="draft_model", model="other"),
]
DRAFT_MODEL_WINDOW = 5


class Drafter(NamedTuple):
    speculation: Speculation
    accuracy: float
    draft_rows: int

    @property
    def config(self):
        return self.speculation.config

    @property
    def info(self):
        if not self.config.has_model:
            return None
        return DrafterInfo(identity=f"{self.config.method} {self.config.model}", looks_ahead=self.config.looks_ahead)


def random_drafter(random, kind):
    config = kind.model_copy(update={"num_speculative_tokens": random.choice([1, 2, 3, 6])})
    costs = StepCosts(row=random.choice([0.0001, 0.0001, 0.1]), cached_token=0, draft=0.01 * config.has_model)
    return Drafter(Speculation(config, costs), random.choice([0.3, 0.7, 0.9, 1]), draft_rows=random.choice([2, 64]))


def with_draft_caches(layout, method):
    """The layout with one more layer, like the model's first that has K and V. A draft model also has a window."""
    caches = [slot and layout.groups[slot.group].spec for slot in layout.slots]
    like = next((spec for spec in caches if isinstance(spec, KvSpec)), FULL)
    windows = {"ngram": [], "draft_model": [DRAFT_MODEL_WINDOW, None]}.get(method, [None])
    draft_caches = [replace(like, window=window, is_chunked=False).as_draft() for window in windows]
    return Layout.for_sharding(caches + draft_caches, layout.sharding, 1)


class DraftingDevice(Device):
    """Keeps each slot's position and drafts to itself, as a GPU does. The host's positions are only upper bounds.

    A rejected row leaves the KV of its wrong token behind, and a drafter's further passes leave rubbish.
    """

    def __init__(self, scheduler, limits, memories, allowed_types, drafter, random):
        super().__init__(scheduler, limits, memories, allowed_types)
        self._drafter, self._random = drafter, random
        self._drafts = {}
        """By slot, those that follow its newest token."""

    def queue(self, step):
        super().queue(step)
        if self.stages > 1 and step.drafting is not None:
            self._add_given_drafts(self._queued[-1].works, step.batch)

    def _add_given_drafts(self, works, batch):
        """The stages before the last know only the drafts that are in the batch."""
        assert batch.tokens.min() >= 0, "the first stage lacks the last one's drafts"
        for row in batch.draft_depths.nonzero()[0].tolist():
            tokens = works[row - 1].text.tokens[: works[row].start]
            tokens.append(batch.tokens[row])
            works[row] = works[row]._replace(text=works[row].text._replace(tokens=tokens))

    def _run_last_stage(self, queued, seconds):
        step, drafting = queued.step, queued.step.drafting
        if drafting is None:
            self._drafts |= {slot: [] for slot in step.sampled.slots.tolist()}
            return super()._run_last_stage(queued, seconds)
        assert len(step.sampled.slots) <= self.limits.decode_rows, "a step has too many rows"
        decode_rows = step.tokens - step.prefill_tokens
        if step.chunks:
            self._check_inputs(step.batch.tokens[decode_rows:], queued.spans[decode_rows:])
        self._drafts |= {setup.slot: [] for setup in step.setups}

        # Rows are those of the logits, and works are the batch's sequences.
        sampled, kept_rows, newest_works = [], [], []
        chunk_works = iter(index for index, chunk in enumerate(step.chunks, decode_rows) if chunk.is_sampled)
        for slot, count in zip(drafting.slots.tolist(), drafting.to_verify.tolist(), strict=True):
            first_row = len(sampled)
            said = self._setups[slot].tokens[:]
            assert step.sampled.positions[first_row] >= len(said), "the host's position is not an upper bound"
            samples, kept = self._verify(slot, count)
            sampled += samples
            kept_rows.append(kept)
            if first_row < decode_rows:
                self._resolve_rows(queued, first_row, slot, said, count, kept)
            newest_works.append(first_row if first_row < decode_rows else next(chunk_works))
        self._tell_following(queued, decode_rows)
        self.run_stage(self.stages - 1)

        slots = drafting.slots.tolist()
        drafts = np.zeros((len(slots), self._drafter.config.num_speculative_tokens), np.int32)
        for place, (slot, count) in enumerate(zip(slots, drafting.to_propose.tolist(), strict=True)):
            drafts[place, :count] = self._drafts[slot] = self._propose(slot, count, queued.works[newest_works[place]])
        newest_positions = [len(self._setups[slot].tokens) - 1 for slot in slots]
        verdicts = Verdicts(np.array(kept_rows, np.int32), np.array(newest_positions, np.int32), drafts)
        return StepResult(samples_of(sampled), samples_of(step.scored_tokens), seconds, verdicts)

    def _verify(self, slot, count):
        """Returns the samples of all of a slot's rows, and how many of them are kept."""
        setup = self._setups[slot]
        drafts = self._drafts[slot][:count]
        assert len(drafts) == count, "a draft was verified that had not been proposed"
        samples = [next_token([*setup.tokens, *drafts[:depth]], setup.sampling.seed) for depth in range(1 + count)]
        kept = 1 + next((depth for depth, draft in enumerate(drafts) if draft != samples[depth]), count)
        setup.tokens.extend(samples[:kept])
        self.stops_before_kept_rows += any(token in setup.sampling.stop_tokens for token in samples[: kept - 1])
        return samples, kept

    def _resolve_rows(self, queued, first_row, slot, said, count, kept):
        """Give a slot's rows the tokens and positions that they have on the device."""
        batch = queued.step.batch
        as_drafted = said[:]
        as_drafted.extend([max(0, draft) for draft in self._drafts[slot][:count]] + [0])
        for depth in range(1 + count):
            row, position = first_row + depth, len(said) - 1 + depth
            if batch.tokens[row] < 0:
                assert divmod(~batch.tokens[row], self.limits.sequences) == (depth, slot), "a wrong input"
            else:
                assert (batch.tokens[row], batch.positions[row]) == (as_drafted[position], position), "a wrong input"
            self.corrected_positions += int(batch.positions[row]) != position
            work = queued.works[row]
            text = work.text._replace(tokens=self._setups[slot].tokens if depth < kept else as_drafted)
            queued.works[row] = work._replace(text=text, start=position, end=position + 1, is_rejected=depth >= kept)

    def _tell_following(self, queued, decode_rows):
        """A head takes the token after each one of a chunk from the step, or after the last one from the sampler."""
        step = queued.step
        following = step.drafting.chunk_following.tolist()
        assert len(following) == step.prefill_tokens
        ending_slots = iter(step.sampled.slots[decode_rows:].tolist())
        for index, chunk in enumerate(step.chunks, decode_rows):
            its_own, following = following[: chunk.end - chunk.start], following[chunk.end - chunk.start :]
            if chunk.is_sampled:
                its_own[-1] = self._setups[next(ending_slots)].tokens[-1]
            work = queued.works[index]
            tokens = work.text.tokens[: chunk.start + 1]
            tokens.extend(its_own)
            queued.works[index] = work._replace(text=work.text._replace(tokens=tokens))

    def _propose(self, slot, count, work):
        setup = self._setups[slot]
        newest = len(setup.tokens) - 1
        for memory in self.memories:
            memory.spoil_draft_rows(work.lease, range(newest, newest + count))
        tokens = list(setup.tokens)
        for _ in range(count):
            right = next_token(tokens, setup.sampling.seed)
            is_right = self._random.random() < self._drafter.accuracy
            tokens.append(right if is_right else self._random.choice([NO_DRAFT, (right + 1) % VOCAB]))
        return tokens[newest + 1 :]
