"""The compute backends, behind one interface."""
