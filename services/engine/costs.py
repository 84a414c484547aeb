"""A worker's recent costs, from which routers decide where to prefill."""

from transom.services.engine.step import Step

_MEMORY = 0.8  # of the past, at each new measurement
_FEWEST_PREFILL_TOKENS = 8  # the time of a smaller step is mostly the reading of the weights


class Average:
    """Of seconds for each unit of work. It is 0 until something has been measured."""

    def __init__(self) -> None:
        self._seconds = self._units = 0.0

    def add(self, seconds: float, units: int = 1) -> None:
        self._seconds, self._units = self._seconds * _MEMORY + seconds, self._units * _MEMORY + units

    @property
    def seconds(self) -> float:
        return self._seconds / self._units if self._units else 0.0


class Costs:
    def __init__(self) -> None:
        self.prefill, self.decode, self.transfer = Average(), Average(), Average()

    def on_step(self, step: Step, seconds: float) -> None:
        if step.batch is not None:
            if (tokens := len(step.batch.tokens)) == step.batch.decodes:
                self.decode.add(seconds)
            elif tokens - step.batch.decodes >= _FEWEST_PREFILL_TOKENS:
                self.prefill.add(seconds, tokens)
