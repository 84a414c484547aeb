"""On the PYTHONPATH of `serve`, this makes steps slow, hang or crash, as the first token of a sequence says.

`make chaos` also names a file in CHAOS_TRAP. While that exists, it has a stage of a migration, a signal and the ids of
some processes. The first of those to reach the stage appends its id to the file's name, and sends itself the signal.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

STUCK, SLOW, HANG, POISON = 296, 297, 298, 299
SOURCE_STAGES = ["the source is asked for the bulk", "the source is asked for the tail"]
TARGET_STAGES = ["the target has the bulk", "the target has the tail"]


def set_trap(trap):
    from transom.proto.transfer import StreamCommit, StreamRequest
    from transom.services.cli import supervisor
    from transom.services.engine.engine import Engine

    on_link_event = Engine.on_link_event
    # Workers keep dying, and waiting for them would take up the run.
    supervisor.MAX_BACKOFF_SECONDS = 0.5

    def spring(stage):
        with suppress(FileNotFoundError):
            wanted = json.loads(trap.read_text())
            if wanted["stage"] == stage and os.getpid() in wanted["pids"]:
                trap.rename(f"{trap}.{os.getpid()}")
                os.kill(os.getpid(), signal.Signals[wanted["signal"]])

    def on_link_event_with_trap(engine, event, now):
        message = getattr(event, "message", None)
        if isinstance(message, StreamRequest):
            spring(SOURCE_STAGES[bool(message.handover_length)])
        elif isinstance(message, StreamCommit):
            spring(TARGET_STAGES[not message.handover_length])
        on_link_event(engine, event, now)

    Engine.on_link_event = on_link_event_with_trap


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
    if "CHAOS_TRAP" in os.environ:
        set_trap(Path(os.environ["CHAOS_TRAP"]))
