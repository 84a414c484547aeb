"""Truncates distributions and draws from them. The engine's `random_sampling` module explains the method."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy import float32, float64
from torch import Tensor

from transom.services.kernels.cpu.jit import Array, helper, kernel, share

# A probability is at most 1, so it has 30 bits.
_DIGIT_BITS = 10
_SHIFTS = (20, 10, 0)
_DIGITS = 1 << _DIGIT_BITS
_LEAST_BUDGET = np.finfo(float32).tiny  # which only the likeliest token is within
_ELEMENTS_FOR_A_THREAD = 1 << 17  # Fewer are done before a thread has woken.


def truncate(probabilities: Tensor, rows: Tensor, limits: Tensor) -> None:
    vocabulary = probabilities.shape[1]
    parts = _parts_for(len(rows), vocabulary)
    histograms = np.empty((parts, _DIGITS), float64)
    candidates = np.empty((parts, vocabulary), float32)
    _run(_truncate, parts, probabilities.numpy(), rows.numpy(), limits.numpy(), histograms, candidates)


def draw(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    tokens = np.empty(len(probabilities), np.int64)
    parts = _parts_for(*probabilities.shape)
    _run(_draw, parts, probabilities.numpy(), uniforms.numpy(), tokens)
    return torch.from_numpy(tokens)


def _parts_for(rows: int, vocabulary: int) -> int:
    return max(1, min(torch.get_num_threads(), rows, rows * vocabulary // _ELEMENTS_FOR_A_THREAD))


def _run(function: Callable[..., None], parts: int, *arguments: Array) -> None:
    """Run a kernel's parts at once. The sampler serves every backend, so it cannot count on the `cpu` one's team."""
    if parts == 1:
        function(0, 1, *arguments)
        return
    with ThreadPoolExecutor(parts - 1) as threads:
        others = [threads.submit(function, part, parts, *arguments) for part in range(1, parts)]
        function(0, parts, *arguments)
    for other in others:
        other.result()


@helper
def _total(row: Array) -> float64:
    total = float64(0)
    for token in range(len(row)):
        total += row[token]
    return total


@helper
def _zero_below(row: Array, threshold: float32) -> None:
    for token in range(len(row)):
        row[token] = float32(0) if row[token] < threshold else row[token]


@helper
def _weigh_digits(values: Array, shift: int, by_probability: bool, histogram: Array) -> None:
    bits = values.view(np.uint32)
    for digit in range(_DIGITS):
        histogram[digit] = 0
    for i in range(len(values)):
        if values[i] > 0:
            histogram[(bits[i] >> shift) & (_DIGITS - 1)] += values[i] if by_probability else float32(1)


@helper
def _gather_digit(values: Array, shift: int, digit: int, out: Array) -> int:
    """Write the positive values that have this digit to `out`, which may be where they are. Returns how many."""
    bits = values.view(np.uint32)
    count = 0
    for i in range(len(values)):
        if (bits[i] >> shift) & (_DIGITS - 1) == digit and values[i] > 0:
            out[count] = values[i]
            count += 1
    return count


@helper
def _keep_within(row: Array, budget: float32, by_probability: bool, histogram: Array, scratch: Array) -> None:
    """Zero each token that has `budget` or more of weight before it."""
    candidates = row
    before = float64(0)
    threshold_bits = 0
    for shift in _SHIFTS:
        _weigh_digits(candidates, shift, by_probability, histogram)
        digit = _DIGITS - 1
        while digit > 0 and float32(before + histogram[digit]) < budget:
            before += histogram[digit]
            digit -= 1
        threshold_bits |= digit << shift
        count = _gather_digit(candidates, shift, digit, scratch)
        candidates = scratch[:count]

    threshold = np.uint32(threshold_bits).view(float32)
    _zero_below(row, threshold)
    # The candidates that are left all equal the threshold, and the budget may run out among them.
    if len(candidates) > 1:
        for token in range(len(row)):
            if row[token] == threshold:
                row[token] = threshold if float32(before) < budget else float32(0)
                before += threshold if by_probability else float32(1)


@helper
def _highest(row: Array) -> Any:
    """Compare the bits as integers, since a loop over floats would not be vectorized."""
    bits = row.view(np.int32)
    highest = np.int32(0)
    for token in range(len(bits)):
        highest = max(highest, bits[token])
    return np.int32(highest).view(float32)


@kernel
def _truncate(
    part: int, parts: int, probabilities: Array, rows: Array, limits: Array, histograms: Array, candidates: Array
) -> None:
    for index in share(len(rows), part, parts):
        row = probabilities[rows[index]]
        top_k = limits[index, 0]
        top_p = limits[index, 1]
        min_p = limits[index, 2]
        if top_k < len(row):
            _keep_within(row, top_k, False, histograms[part], candidates[part])
        if top_p < np.inf:
            budget = max(top_p * float32(_total(row)), _LEAST_BUDGET)
            _keep_within(row, budget, True, histograms[part], candidates[part])
        if min_p > 0:
            _zero_below(row, min_p * _highest(row))


@kernel
def _draw(part: int, parts: int, probabilities: Array, uniforms: Array, tokens: Array) -> None:
    for index in share(len(probabilities), part, parts):
        row = probabilities[index]
        target = _total(row) * uniforms[index]
        tokens[index] = len(row) - 1  # for a row of NaN
        cumulative = float64(0)
        for token in range(len(row)):
            cumulative += row[token]
            if cumulative >= target:
                tokens[index] = token
                break
