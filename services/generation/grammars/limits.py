"""What one grammar may cost a worker. docs/grammars.md states these."""

MAX_GRAMMAR_BYTES = 4 << 20
MAX_CPU_SECONDS = 5.0
"""To compile it, and again for each mask, together with the tokens that lead to that mask."""
MAX_MEMORY_BYTES = 192 << 20
MEMORY_BYTES_PER_REPLY = 8 << 20
"""Each reply has its own copy of the lexer's tables, so a grammar with many may go beyond `MAX_MEMORY_BYTES`."""
STACK_BYTES = 8 << 20
CPU_TICK_SECONDS = 0.025
"""A grammar process looks at what it has used whenever it has used this much more."""
