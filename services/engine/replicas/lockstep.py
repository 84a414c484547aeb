"""Keeps replicas that share their experts in step. No I/O, no clock.

A forward pass exchanges tokens with the same pass of every other replica, so none can end until all have launched it.
Each replica counts the passes that it has launched. One that gets ahead of all that it has heard of announces its
count, and a replica that is behind and has nothing to run launches a filler:

    pass            1        2        3        4
    replica 0     step*    step*    step*    filler             * is announced
    replica 1    filler    step     step     step*

A filler is never ahead, so nothing is run or sent while all replicas are idle. And nobody waits for permission to
launch a step, so the replica that has launched the fewest passes can always finish those, and then launches the next.
"""

from typing import NamedTuple

from transom.services.engine.step import Step, filler_step


class Turn(NamedTuple):
    step: Step | None
    """What to launch."""
    announcement: int | None = None
    """What to tell every other replica."""


class Lockstep:
    def __init__(self, stages: int) -> None:
        self.fillers = 0
        self._stages = stages
        self._launched_passes = 0
        self._announced_passes = 0

    def on_announcement(self, passes: int) -> bool:
        """Another replica has launched this many passes. Returns whether the step loop must be woken."""
        self._announced_passes = max(self._announced_passes, passes)
        return self._is_behind

    def on_scheduled(self, step: Step | None, own_steps_in_flight: int) -> Turn:
        """The engine has scheduled a step, or has found nothing to run yet."""
        if step is None:
            return self._fill(own_steps_in_flight)
        if not step.is_forward_pass:
            return Turn(step)
        self._launched_passes += 1
        if self._launched_passes <= self._announced_passes:
            return Turn(step)
        self._announced_passes = self._launched_passes
        return Turn(step, self._launched_passes)

    def _fill(self, own_steps_in_flight: int) -> Turn:
        # The engine may only be waiting for a step's result, and its next step would then queue behind the filler.
        # A pipeline with a stage to spare loses nothing by one, and holding it back would empty the others' stages.
        if not self._is_behind or own_steps_in_flight >= self._stages:
            return Turn(None)
        self._launched_passes += 1
        self.fillers += 1
        return Turn(filler_step())

    @property
    def _is_behind(self) -> bool:
        return self._launched_passes < self._announced_passes
