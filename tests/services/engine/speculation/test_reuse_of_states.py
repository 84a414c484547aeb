"""A recurrent model's next turn resumes near the end of a reply that had drafts, and from the right state."""

from functools import cache

import pytest

from support.checkpoints import random_prompt
from support.drafts import ScriptedDrafter, draft_counts, speculating
from support.pair import Pair

PROMPT = random_prompt(13)
REPLY = 40
DRAFTS = 4
BLOCK = 8
# A snapshot is taken once a block, at the end of a step. The one after the reply's last step may be of no use.
MOST_RECOMPUTED = BLOCK + 2 * (1 + DRAFTS)
ACCURACIES = {"right": lambda position: True, "mixed": lambda position: position % 3}
OVERLAPS = [True, pytest.param(False, marks=pytest.mark.wide)]


@cache
def plain_pair(model):
    return Pair(model, no_block_reuse=True)


def plain_answer(model, prompt, max_tokens):
    return plain_pair(model).answer(prompt, max_tokens=max_tokens, remote=False)


class Chat:
    def __init__(self, model, accuracy, overlaps):
        self.model = model
        self.whole = plain_answer(model, PROMPT, REPLY)
        options = {"tokens_per_block": BLOCK, "no_async_scheduling": not overlaps, "kv_cache_size": "8MiB"}
        self.pair = Pair(model, generation=speculating(drafts=DRAFTS) | options)
        self.side = self.pair.generation
        self._is_right = ACCURACIES[accuracy]

    def begin(self, salt, **fields):
        self._salt = bytes([salt])
        self.side.runner.drafter = ScriptedDrafter([PROMPT + self.whole.tokens], self._is_right)
        return self.pair.submit(PROMPT, **{"max_tokens": REPLY} | fields, remote=False, salt=self._salt)

    def recomputed_in_next_turn(self, reply_tokens):
        """How many tokens of the last turn it runs again. Its answer must have the bits of a cold worker's."""
        last_turn = PROMPT + self.whole.tokens[:reply_tokens]
        prompt = last_turn + random_prompt(3, seed=1)
        self.side.runner.drafter = ScriptedDrafter([prompt])
        self.side.spans.clear()
        answer = self.pair.answer(prompt, max_tokens=2, remote=False, salt=self._salt)
        assert answer == plain_answer(self.model, prompt, 2)
        self.pair.assert_clean()
        return len(last_turn) - next(span.start for spans in self.side.spans for span in spans)


@pytest.mark.parametrize("overlaps", OVERLAPS)
@pytest.mark.parametrize("accuracy", ACCURACIES)
def test_after_a_stop_token_among_accepted_drafts(tiny, accuracy, overlaps):
    chat = Chat(tiny("qwen3.5"), accuracy, overlaps)
    tokens = chat.whole.tokens
    stops = [index for index in range(MOST_RECOMPUTED + 2, REPLY - 1) if tokens.index(tokens[index]) == index][:6]
    assert len(stops) == 6
    for index in stops:
        client = chat.begin(index, sampling={"stop_tokens": (tokens[index],)})
        chat.pair.run()
        assert client.answer.tokens == tokens[: index + 1]
        assert chat.recomputed_in_next_turn(index + index % 2) <= MOST_RECOMPUTED
    assert draft_counts(chat.side)[0] > REPLY


@pytest.mark.parametrize("overlaps", OVERLAPS)
def test_after_the_limit_on_tokens(tiny, overlaps):
    """No draft goes beyond the limit, so the working state ends where the reply does, and is kept."""
    chat = Chat(tiny("qwen3.5"), "mixed", overlaps)
    for length in range(21, 25):
        chat.begin(length, max_tokens=length)
        chat.pair.run()
        assert chat.recomputed_in_next_turn(length) == 1


@pytest.mark.parametrize("overlaps", OVERLAPS)
@pytest.mark.parametrize("is_preempted", [False, True])
def test_after_a_cancel_or_a_preemption(tiny, is_preempted, overlaps):
    chat = Chat(tiny("qwen3.5"), "mixed", overlaps)
    scheduler = chat.side.engine.scheduler
    for length in range(20, 32, 3):
        client = chat.begin(length)
        chat.pair.run(until=lambda client=client, length=length: len(client.outputs) >= length)
        sampled = len(client.outputs)
        if is_preempted:
            scheduler.preempt(scheduler.running[0])
            del chat.side.spans[:]
            in_flight = len(chat.side.queued)
            chat.pair.run()
            assert client.answer == chat.whole
            assert len(PROMPT) + sampled - chat.side.spans[in_flight][0].start <= MOST_RECOMPUTED
        else:
            chat.pair.generator.end(client.stream)
            chat.pair.run()
            assert chat.recomputed_in_next_turn(sampled) <= MOST_RECOMPUTED
    assert all(draft_counts(chat.side))
