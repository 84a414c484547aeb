"""Conversions between a pool and the link, in pieces, and before and after the CPU's kernels are compiled."""

from concurrent.futures import Future

import numpy as np
import pytest
import torch

from transom.services.engine.startup import link_converter
from transom.services.engine.startup.link_converter import GroupPool, LinkConverter
from transom.services.kernels.quantization.kv_format import KvFormat
from transom.services.kernels.quantization.kv_rows import decode, encode
from transom.transceiver.spans import Conversion, Cut, Span

FORMATS = {name: KvFormat(name, 24, wide_tail=6) for name in ("fp8", "int8")}
ROW_BYTES = 24 * 2


def converter_of(pool, is_compiled):
    converter = LinkConverter([GroupPool(pool, None, FORMATS)])
    if is_compiled:
        converter.start_compiling()
        converter._compiled.result()
    else:
        converter._compiled = Future()
    return converter


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("dtype", FORMATS)
def test_slices_of_pages_go_there_and_back_and_nothing_else_is_touched(monkeypatch, dtype, is_compiled):
    monkeypatch.setitem(link_converter._ELEMENTS_AT_ONCE, "cpu", 5 * 24)
    pool = torch.randn(3, 2, 8, 24, generator=torch.Generator().manual_seed(0)).bfloat16()
    pool[0, :, 7] = torch.nan  # as a slot that was never written may be
    # The last four tokens of pages 2 and 0.
    cut = Cut(4 * ROW_BYTES, rows=2, stride_bytes=8 * ROW_BYTES)
    conversion = Conversion(dtype, 2 * 4 * FORMATS[dtype].row_bytes)
    span = Span(range(2), np.array([36, 4]) * ROW_BYTES, cut, conversion=conversion)
    buffer = np.empty(span.size_bytes, np.uint8)
    converter_of(pool, is_compiled).gather(span, buffer)

    received, expected = torch.zeros_like(pool), torch.zeros_like(pool)
    converter_of(received, is_compiled).scatter(buffer, span)
    expected[[2, 0], :, 4:] = decode(encode(pool[[2, 0], :, 4:], FORMATS[dtype]), FORMATS[dtype]).bfloat16()
    torch.testing.assert_close(received, expected, rtol=0, atol=0, equal_nan=True)


def test_a_group_whose_rows_do_not_divide_its_pages_is_converted_by_its_own_format():
    page_items, head_size = 2 * 4 * 24 + 8, 24
    pool = torch.randn(3, page_items, generator=torch.Generator().manual_seed(0)).bfloat16()
    received, expected = torch.zeros_like(pool), torch.zeros_like(pool)

    def rows_in(pages):
        return pages[:, :-8].view(3, 8, head_size)

    def converter_with(pages):
        converter = LinkConverter([GroupPool(pages, None, {}), GroupPool(rows_in(pages), None, FORMATS)])
        converter._compiled = Future()
        return converter

    # The second half of the rows of pages 2 and 1.
    offsets = np.array([2, 1]) * 2 * page_items + 4 * ROW_BYTES
    conversion = Conversion("int8", 4 * FORMATS["int8"].row_bytes, group=1)
    span = Span(range(2), offsets, Cut(4 * ROW_BYTES, alignment_bytes=2 * page_items), conversion=conversion)
    buffer = np.empty(span.size_bytes, np.uint8)
    converter_with(pool).gather(span, buffer)
    converter_with(received).scatter(buffer, span)
    rows_in(expected)[1:, 4:] = decode(encode(rows_in(pool)[1:, 4:], FORMATS["int8"]), FORMATS["int8"])
    assert torch.equal(received, expected)
