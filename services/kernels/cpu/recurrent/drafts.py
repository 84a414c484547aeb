"""Notes what drafts would do to a state, and later does it for the accepted ones, with the bits that `scan` gives."""

from transom.services.kernels.cpu.intrinsics import fma, narrow
from transom.services.kernels.cpu.jit import Array, helper, kernel
from transom.services.kernels.cpu.team import UNSPLIT, run_parts
from transom.services.kernels.cpu.threading_intrinsics import this_call
from transom.services.kernels.recurrent import StateSlot

Updates = tuple[Array, Array, Array, Array]
"""The inputs, keys, updates and decays of a DraftUpdates."""


@helper
def _copy(source: Array, target: Array) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@helper
def note_decays(drafts: Updates | None, first_row: int, matrix: int, of_run: Array) -> None:
    if drafts is not None:
        _, _, _, decays = drafts
        _copy(of_run, decays[first_row : first_row + len(of_run), matrix])


@helper
def note_run(drafts: Updates | None, first_row: int, tail: int, of_run: Array, qkv: Array, by_head: Array) -> None:
    """Note the rest for one key head. `of_run` has each draft's inputs, and `by_head` its value heads' updates."""
    if drafts is not None:
        inputs, keys, updates, _ = drafts
        heads_per_key = updates.shape[1] // keys.shape[1]
        for token in range(len(of_run)):
            row = first_row + token
            _copy(of_run[token], inputs[row, tail])
            _copy(qkv[token, keys.shape[2] :], keys[row, tail])
            for head in range(heads_per_key):
                _copy(by_head[token, head * updates.shape[2] :], updates[row, tail * heads_per_key + head])


@helper
def _update_matrix(matrix: Array, drafts: Updates, rows: range, tail: int, number: int) -> None:
    _, keys, updates, decays = drafts
    columns = updates.shape[2]
    for line in range(keys.shape[2]):
        state = matrix[line * columns :]
        for row in rows:
            decay = decays[row, number]
            factor = keys[row, tail, line]
            update = updates[row, number]
            for i in range(columns):
                state[i] = fma(decay, state[i], factor * update[i])


@helper
def _push_input(tail: Array, newest: Array) -> None:
    """Drop the oldest input of a tail."""
    kept = len(tail) - len(newest)
    _copy(tail[len(newest) :], tail[:kept])
    for i in range(len(newest)):
        tail[kept + i] = narrow(newest[i], tail)


@kernel
def keep_drafts(
    part: int,
    team: Array,
    threads: int,
    drafts: Updates,
    slot_fields: tuple[int, ...],
    tail_tokens: int,
    first_rows: Array,
    last_rows: Array,
    pages: Array,
    matrix_pool: Array,
    tail_pool: Array,
) -> None:
    """Do every `threads`th task, which is one stream's key head in one layer."""
    inputs, keys, updates, _ = drafts
    _, tails, key_size = keys.shape
    tasks = len(first_rows) * tails
    if part == UNSPLIT:
        return run_parts(team, this_call(), min(threads, tasks))
    slot = StateSlot(*slot_fields)
    heads_per_key = updates.shape[1] // tails
    tail_size = tail_tokens * inputs.shape[2]
    for task in range(part, tasks, threads):
        stream, tail = divmod(task, tails)
        if last_rows[stream] == first_rows[stream]:
            continue
        rows = range(first_rows[stream] + 1, last_rows[stream] + 1)
        for number in range(tail * heads_per_key, (tail + 1) * heads_per_key):
            column, place = divmod(number, slot.matrices_per_page)
            matrix = matrix_pool[pages[stream, column], place * key_size * updates.shape[2] :]
            _update_matrix(matrix, drafts, rows, tail, number)
        column, place = divmod(tail, slot.tails_per_page)
        page = tail_pool[pages[stream, slot.tail_column + column]]
        for row in rows:
            _push_input(page[place * tail_size : (place + 1) * tail_size], inputs[row, tail])
