"""On the PYTHONPATH of `serve`, this makes steps slow, hang or crash, as the first token of a sequence says."""

import os
import sys
import time

STUCK, SLOW, HANG, POISON = 296, 297, 298, 299

if sys.orig_argv[1:4] == ["-m", "transom", "serve"]:
    from transom.services.engine.engine import Engine
    from transom.services.engine.execution.model_runner import ModelRunner

    schedule, launch_sampling = Engine.schedule, ModelRunner.launch_sampling
    first_tokens = {}

    def schedule_and_note(engine, now):
        step = schedule(engine, now)
        if step is not None:
            sequences = [*engine.scheduler.decoding.sequences[step.sampled.slots], *(each[0] for each in step.chunks)]
            first_tokens[id(step)] = {sequence.tokens[0] for sequence in sequences}
        return step

    def launch_with_faults(runner, forward):
        firsts = first_tokens.pop(id(forward.step), ())
        if POISON in firsts:
            os._exit(9)
        time.sleep(3600 if STUCK in firsts else 4 if HANG in firsts else 0.02 if SLOW in firsts else 0)
        return launch_sampling(runner, forward)

    Engine.schedule, ModelRunner.launch_sampling = schedule_and_note, launch_with_faults
