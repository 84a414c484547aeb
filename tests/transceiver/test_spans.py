"""Which slices share a message, and what a receiver takes a message for."""

import numpy as np
import pytest

from simulation.long_prompt import transfer_cost
from support.spans import whole_pages
from transom.transceiver.spans import Cut, Expected, Span

SPAN = whole_pages([4, 5, 6, 1, 0], page_bytes=10)


@pytest.mark.parametrize(("limit", "counts"), [(0, [1] * 5), (9, [1] * 5), (39, [3, 2]), (999, [5])])
def test_a_message_has_as_many_slices_as_fit_and_at_least_one(limit, counts):
    assert [len(message.numbers) for message in SPAN.messages(limit)] == counts


def test_only_ascending_neighbours_are_a_run():
    assert [message.as_run() for message in SPAN.messages(30)] == [slice(40, 70), None]


@pytest.mark.parametrize(
    ("span", "runs"),
    [
        (SPAN, [(40, 30), (10, 10), (0, 10)]),
        (SPAN.part(1, 2), [(50, 10)]),
        (Span(range(2), np.array([0, 25]), Cut(5, rows=2, stride_bytes=20)), [(0, 5), (20, 10), (45, 5)]),
    ],
)
def test_neighbouring_rows_join_into_runs_and_keep_their_order(span, runs):
    assert list(zip(*span.runs(), strict=True)) == runs


def test_each_slice_is_claimed_once():
    expected = Expected([SPAN])
    assert expected.claim(2, 30, 30).span.offsets.tolist() == [60, 10, 0]
    assert expected.claim(3, 10, 30) is expected.claim(5, 10, 30) is None
    assert expected.claim(0, 20, 30).fault is None
    assert expected.claim(1, 10, 30) is None


@pytest.mark.parametrize(
    ("number", "size", "fault"),
    [
        (0, 0, "0 bytes, which is not some slices of 10"),
        (0, 15, "15 bytes, which is not some slices of 10"),
        (0, 40, "the limit is 30"),
        (0, 30, "not all of them are expected"),
        (4, 20, "not all of them are expected"),
    ],
)
def test_a_message_of_a_wrong_length_is_a_fault(number, size, fault):
    expected = Expected([SPAN])
    expected.claim(2, 10, 30)
    assert fault in expected.claim(number, size, 30).fault


@pytest.mark.parametrize("tokens_per_step", [512, 8192], ids=["a CPU's chunks", "a GPU's chunks"])
@pytest.mark.parametrize("ranks", [1, 4])
def test_8000_tokens_of_gemma_3_27b_take_at_most_200_messages(tokens_per_step, ranks):
    assert transfer_cost(8000, tokens_per_step, ranks).messages <= 200


def test_without_packing_they_take_a_message_for_each_page():
    full_pages, windowed_pages = 250 * 5, 32 * 26
    assert transfer_cost(8000, 512, can_pack=False).messages == full_pages + windowed_pages
