"""The `transom` command, except that weights are made up on the device, so that a large model needs no files.

`serve` forks its workers, so they inherit this.
"""

import os
from functools import cache
from pathlib import Path

import torch

from transom.services.cli.main import main
from transom.services.models.loading.files.tensors import Extent
from transom.services.models.loading.weights import Weights

# The embedding outweighs what the layers add to it. Otherwise all tokens grow alike, and choose the same few experts.
EMBEDDING_SCALE = 8
MXFP4_SCALE = 127 - 7  # 2 ** -7, which makes gpt-oss's experts about as large as the wide weights here


def make_up(name, shape):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if name.endswith("_blocks"):
        return torch.randint(256, shape, dtype=torch.uint8, device=device)
    if name.endswith("_scales"):
        return torch.full(shape, MXFP4_SCALE, dtype=torch.uint8, device=device)
    if "norm" in name:
        return torch.ones(shape, device=device)
    scale = EMBEDDING_SCALE if "embed" in name else shape[-1] ** -0.5
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=scale)


def made_up_reader(weights, name, *shape, **_):
    weights.skip_tensors(name)
    return cache(lambda: make_up(name, shape))


def no_extent(weights, name):
    """There is nothing to read ahead."""
    return Extent(Path(os.devnull), 0, 0)


if __name__ == "__main__":
    Weights.reader = made_up_reader
    Weights.extent_of = no_extent
    main()
