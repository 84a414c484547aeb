"""The parts of prompts that some checkpoints write with Python code of their own, which is never run."""
