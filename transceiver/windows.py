"""An attention window counts the current token, and None is full attention."""

Window = int | None
