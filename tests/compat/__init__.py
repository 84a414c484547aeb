"""Holds today's code to what each release promised. `make compat-check` runs it.

COMMIT/      what that release wrote, and its internals.py. Nothing in such a folder is ever edited.
today/       internals.py for the working tree: the one file to edit when an internal name moves
probes/      programs that run on either tree and print what they find as JSON
recording/   writes a release's folder: `cd tests && ../.venv/bin/python -m compat.recording COMMIT`
"""
