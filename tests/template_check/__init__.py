"""The parts of `check_templates.py`."""
