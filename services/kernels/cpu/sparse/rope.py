"""RoPE on the last elements of each head, and its inverse. In both kernels, x has the axes (token, head, element)."""

from transom.services.kernels.cpu.cache_write import rotate_halves
from transom.services.kernels.cpu.jit import Array, kernel, share
from transom.services.kernels.cpu.team import UNSPLIT, run_parts
from transom.services.kernels.cpu.threading_intrinsics import this_call


@kernel
def rotate(part: int, team: Array, threads: int, x: Array, rotation: Array, positions: Array) -> None:
    parts = min(threads, len(x))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    _, heads, size = x.shape
    first_rotated = size - rotation.shape[1]
    for token in share(len(x), part, parts):
        for head in range(heads):
            rotate_halves(x[token, head, first_rotated:], rotation[positions[token]])


@kernel
def unrotate(part: int, team: Array, threads: int, x: Array, rotation: Array, positions: Array, scratch: Array) -> None:
    """Leave each pair as neighbours. `scratch` has a row as wide as the rotation for each part."""
    parts = min(threads, len(x))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    _, heads, size = x.shape
    half = rotation.shape[1] // 2
    pairs = scratch[part]
    for token in share(len(x), part, parts):
        cosines = rotation[positions[token]]
        sines = cosines[half:]
        for head in range(heads):
            rotary = x[token, head, size - 2 * half :]
            second_half = rotary[half:]
            for i in range(half):
                pairs[2 * i] = rotary[i] * cosines[i] + second_half[i] * sines[i]
                pairs[2 * i + 1] = second_half[i] * cosines[i] - rotary[i] * sines[i]
            for i in range(len(rotary)):
                rotary[i] = pairs[i]
