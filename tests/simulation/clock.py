import heapq
import random
from functools import partial
from itertools import count


class Clock:
    """The only source of time and of chance."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self._due, self._order = [], count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), partial(action, *arguments)))

    def every(self, seconds, action):
        def repeat():
            if action() is not False:
                self.after(seconds, repeat)

        self.after(self.random.uniform(0, seconds), repeat)

    def latency(self):
        return self.random.expovariate(1000 if self.random.random() < 0.97 else 4)

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self._due and self._due[0][0] <= end and not until():
            self.now, _, action = heapq.heappop(self._due)
            action()
