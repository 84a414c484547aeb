"""Options that make a worker speculate, and a drafter that is right where a test tells it to be."""

import json

import torch

from support.checkpoints import VOCAB

# With only three tokens to choose from, a random model repeats itself often enough for prompt lookup.
REPETITIVE = {"logit_bias": ((5, 30.0), (6, 30.0), (7, 30.0))}


def speculating(method="ngram", drafts=4, **fields):
    """A worker's option, for `Pair` and the like."""
    return {"speculative_config": json.dumps({"method": method, "num_speculative_tokens": drafts, **fields})}


def draft_counts(side):
    return side.engine.stats.accepted_drafts, side.engine.stats.rejected_drafts


def answers_together(pair, prompts, max_tokens, temperature, **fields):
    """Every other prompt is sampled at `temperature`, and those after the first two are prefilled remotely."""
    clients = [
        pair.submit(
            prompt, max_tokens, remote=number > 1, temperature=temperature * (number % 2), seed=number, **fields
        )
        for number, prompt in enumerate(prompts)
    ]
    pair.run()
    assert not pair.failures
    pair.assert_clean()
    return [client.answer for client in clients]


class ScriptedDrafter:
    """Knows how each prompt goes on. Put it in `runner.drafter` of a worker that was started for prompt lookup."""

    def __init__(self, texts, is_right=lambda position: True):
        """`texts` are prompts with their replies."""
        self._texts = [list(text) for text in texts]
        self._is_right = is_right
        self._by_slot = {}

    def propose(self, verified):
        step = verified.step
        for setup in step.setups:
            known = list(setup.tokens)
            self._by_slot[setup.slot] = next(text for text in self._texts if text[: len(known)] == known)
        count = step.drafting.to_propose.max(initial=0)
        if not count:
            return None
        newest = (verified.positions[verified.last_rows] + 1).tolist()
        drafts = [
            [self._guess(self._by_slot[slot], position + 1 + depth) for depth in range(count)]
            for slot, position in zip(step.drafting.slots.tolist(), newest, strict=True)
        ]
        return torch.tensor(drafts, dtype=torch.int32, device=verified.tokens.device)

    def _guess(self, text, position):
        token = text[position] if position < len(text) else 0
        return token if self._is_right(position) else (token + 1) % VOCAB
