"""On a worker's PYTHONPATH, this makes its steps slow, hang or crash, as the first token of a sequence says."""

import os
import sys
import time

STUCK, SLOW, HANG, POISON = 296, 297, 298, 299

if sys.orig_argv[3:4] == ["transom"] and sys.orig_argv[4] in ("context", "generation"):
    from transom.services.engine.execution.model_runner import ModelRunner

    run = ModelRunner.run

    def run_with_faults(runner, step):
        firsts = {chunk.sequence.tokens[0] for chunk in step.chunks}
        if POISON in firsts:
            os._exit(9)
        time.sleep(3600 if STUCK in firsts else 4 if HANG in firsts else 0.02 if SLOW in firsts else 0)
        return run(runner, step)

    ModelRunner.run = run_with_faults
