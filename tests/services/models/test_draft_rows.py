"""In every kind of layer, drafts give what single steps give, and rejected ones leave nothing behind."""

import pytest
import torch

from support.checkpoints import VOCAB, random_prompt
from support.stepped_decoder import SteppedDecoder

LENGTH = 64
PROMPTS = (17, 6)
# For each step and stream: its drafts, and how many of them are right. Steps without drafts follow accepted ones.
STEPS = [
    [(3, 0), (8, 8)],
    [(8, 3), (0, 0)],
    [(0, 0), (4, 1)],
    [(8, 8), (8, 0)],
    [(3, 1), (8, 5)],
    [(8, 0), (3, 2)],
    [(0, 0), (0, 0)],
]
SHORT_STEPS = [[(3, 1), (0, 0)], [(0, 0), (2, 2)], [(2, 0), (0, 0)]]


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


@pytest.mark.parametrize(
    ("name", "backend", "kv_element"),
    [
        ("gemma3", "cpu", None),
        ("qwen3.5", "cpu", None),
        ("nemotron-h", "torch", None),
        *(wide(name, "cpu", None) for name in ("nemotron-h", "gemma4", "llama4", "gpt-oss", "gpt-neo")),
        *(wide(name, "cpu", None) for name in ("deepseek-v3", "deepseek-v3.2", "deepseek-v4")),
        wide("gemma3", "cpu", "int8"),
        *(wide(name, "torch", None) for name in ("qwen3.5", "gemma4", "llama4", "deepseek-v3.2", "deepseek-v4")),
    ],
)
def test_drafts_give_what_single_steps_do(tiny, name, backend, kv_element):
    """Sequences 0 and 1 have drafts, 2 and 3 have the same tokens without, and 4 has a chunk in every other step."""
    is_exact = backend == "cpu"
    model = SteppedDecoder(tiny(name), backend, 5, LENGTH, kv_element=kv_element, threads=2 if is_exact else 1)
    texts = [list(random_prompt(LENGTH, seed)) for seed in range(2)]
    model.step(chunks=[(owner, 0, texts[owner % 2][: PROMPTS[owner % 2]]) for owner in range(4)])
    positions = list(PROMPTS)
    for number, step in enumerate(STEPS if is_exact else SHORT_STEPS):
        streams = []
        for owner, (drafts, right) in enumerate(step):
            tokens = texts[owner][positions[owner] :][: 1 + drafts]
            wrong = [(token + 1) % VOCAB for token in tokens[1 + right :]]
            streams.append((owner, positions[owner], tokens[: 1 + right] + wrong))
        chunks = [(4, 0, texts[0][:3])] if number % 2 else []
        hidden = model.step(streams, chunks, accepted=[right for _, right in step])

        for owner, rows in enumerate(hidden.split([1 + drafts for drafts, _ in step])):
            for row in rows[: 1 + step[owner][1]]:
                position = positions[owner]
                [expected] = model.step([(2 + owner, position, [texts[owner][position]])])
                torch.testing.assert_close(row, expected, rtol=0, atol=0 if is_exact else 1e-4)
                positions[owner] += 1
