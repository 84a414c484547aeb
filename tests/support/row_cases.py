"""How a backend's operations on parts of rows are checked, on any device, and launched to be compiled."""

import torch
from torch.nn import functional

from support.kernel_cases import assert_close, random, random_norm


def check_split(backend):
    x = random(backend, 3, 4 * 37)
    parts = backend.split(x, 4)
    assert torch.stack(parts).equal(torch.stack(x.chunk(4, dim=1)))
    assert all(part.is_contiguous() for part in parts)


def check_norms_across_ranks(backend, widths=(1100, 70)):
    """Two ranks have half of the heads each."""
    torch.manual_seed(0)
    sections = (*widths, widths[1])
    sizes = torch.tensor([3.0, 0.1, 1.0]).repeat_interleave(torch.tensor(sections)).to(backend.device, backend.dtype)
    own, other = random(backend, 2, 3, sum(sections)) * sizes
    norm = random_norm(backend, sum(widths))
    q, k, v = zip(own.float().split(sections, dim=1), other.float().split(sections, dim=1), strict=True)
    normed = [functional.rms_norm(torch.cat(both, 1), [2 * both[0].shape[1]], eps=norm.epsilon) for both in (q, k)]
    own_halves = torch.cat([each.chunk(2, dim=1)[0] for each in normed], dim=1)

    sums = backend.sum_squares(own, widths) + backend.sum_squares(other, widths)
    backend.normalize_by(own, sums, widths, 2, norm)
    assert_close(own, torch.cat([own_halves * norm.weight, v[0]], dim=1).to(backend.dtype))


def launch_norms_across_ranks(backend):
    """One of MiniMax M2's four ranks."""
    widths = (1536, 256)
    qkv = random(backend, 2, 2048)
    backend.normalize_by(qkv, backend.sum_squares(qkv, widths), widths, 4, random_norm(backend, sum(widths)))
