"""Notes which kernels Triton's interpreter runs."""

from triton.runtime.interpreter import InterpretedFunction


def note_launches(monkeypatch):
    """Return a set that gains the name of each kernel that is launched from now on."""
    launched = set()
    run = InterpretedFunction.run

    def run_and_note(kernel, *arguments, **options):
        launched.add(kernel.fn.__name__)
        return run(kernel, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "run", run_and_note)
    return launched
