"""The store of a random fleet, and its faults."""

from contextlib import ExitStack
from unittest.mock import patch

from transom.services.engine.store import entries, lookups, reader, search, selection, tier, writer


def scaled_store(random):
    """A context in which the store's units are as small as the simulator's blocks, and its bounds often are too."""
    unit = random.choice([2, 4, 4, 8])
    constants = {"UNIT_TOKENS": unit, "FEWEST_TOKENS": 2 * unit, "WINDOW_ALIGNMENT_TOKENS": 4 * unit}
    if random.random() < 0.5:
        for name in ("MOST_HELD_BYTES", "LOAD_BYTES", "MOST_STEP_BYTES", "MOST_UNSAVED_BYTES", "SAVE_BYTES"):
            constants[name] = random.choice([1, 300, 3000])
    patches = ExitStack()
    for module in (entries, lookups, reader, search, selection, tier, writer):
        for name in constants.keys() & vars(module).keys():
            patches.enter_context(patch.object(module, name, constants[name]))
    return patches


def add_store_fault(world):
    store, clock, pick = world.shape.store, world.clock, world.clock.random.choice
    fault = pick(["slow", "full", "dead", "lossy", "damaged", "damaged"])
    store.counts[f"faults of the store: {fault}"] += 1
    if fault == "lossy":
        store.lose_entries(pick([0.1, 0.5, 1]))
    elif fault == "damaged":
        store.damage_entries(pick([0.1, 0.5, 1]))
    else:
        name, value = ("delay_seconds", pick([0.03, 0.4, 5])) if fault == "slow" else (f"is_{fault}", True)
        setattr(store, name, value)
        clock.after(pick([0.2, 1, 3]), setattr, store, name, 0)
