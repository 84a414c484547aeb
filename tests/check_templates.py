"""Runs the whole round trip of an agent's turn on each chat template in a folder, and fails on a fault.

    python tests/check_templates.py FOLDER

docs/chat-templates.md says what is checked, and how to read the table.
"""

import argparse
import sys
from pathlib import Path

from template_check.round_trip import check_template
from transom.services.router.text.formats.families import CALL_FORMATS
from transom.services.router.text.templates import read_template

_ROW = "{:<24}{:<31}{:<14}{:>9}{:>14}{:>14}{:>14}{:>8}"
_HEADINGS = ("template", "thought", "calls", "replies", "own spelling", "reused: calls", "an answer", "faults")


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a folder of .jinja files")
    folder = parser.parse_args(arguments).folder
    files = sorted(folder.glob("*.jinja"))
    if not files:
        parser.error(f"{folder} has no .jinja files")

    print(_ROW.format(*_HEADINGS))
    faults = []
    for file in files:
        report = check_template(read_template(file))
        print(_row(file.stem, report), flush=True)
        faults += [f"{file.name}: {fault}" for fault in report.faults]
    print("", *faults, f"{len(files)} templates, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


def _row(name, report):
    thought, trips = report.reply_format.thought, report.trips
    parser = next(parser for parser, formats in CALL_FORMATS.items() if report.reply_format.calls in formats)
    own_spellings = sum(trip.is_from_template for trip in trips)
    after_calls = _share_reused([trip for trip in trips if trip.case != "an answer"])
    after_answers = _share_reused([trip for trip in trips if trip.case == "an answer"])
    opening = thought.opening if thought else "-"
    return _ROW.format(name, opening, parser, len(trips), own_spellings, after_calls, after_answers, len(report.faults))


def _share_reused(trips):
    """Round down, so that only all of it is 100%."""
    generated = sum(trip.generated for trip in trips)
    return f"{100 * sum(trip.reused for trip in trips) // generated}%" if trips else "-"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
