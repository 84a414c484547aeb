"""The order in which bodies get a process."""

import asyncio

from transom.services.router.api.preprocessors import line
from transom.services.router.api.preprocessors.line import Line


async def test_smaller_bodies_go_first_but_not_for_ever_and_one_that_leaves_keeps_no_place(monkeypatch):
    waiting = Line(places=1)
    served = []

    async def preprocess(mebibytes):
        async with waiting.place(mebibytes << 20):
            served.append(mebibytes)

    async def join(mebibytes):
        task = asyncio.create_task(preprocess(mebibytes))
        await asyncio.sleep(0)
        return task

    monkeypatch.setattr(line, "SECONDS_PER_MIB", 1000)
    async with waiting.place(0):
        tasks = [await join(mebibytes) for mebibytes in (9, 1, 5, 2, 3)]
        tasks[2].cancel()
        later = line.time.monotonic() + 9000
        with monkeypatch.context() as patch:
            patch.setattr(line, "time", type("Later", (), {"monotonic": lambda: later}))
            tasks.append(await join(0))
    tasks[1].cancel()  # It has just been given the place.
    await asyncio.wait(tasks)
    assert served == [2, 3, 9, 0]
