"""Pages from one process's pool to another's, over the real link."""

import multiprocessing
from queue import SimpleQueue

import torch

from gpu_check.setting import row
from transom.proto.transfer import Commit, Heartbeat
from transom.services.engine.devices import enter_device
from transom.transceiver.link import ExpectPages, MessageReceived, PagesEnded, Route, SendMessage, SendPages
from transom.transceiver.ucx import UcxLink

PAGE_BYTES = 256 << 10


class End:
    def __init__(self, setting, is_sender):
        device = setting.device
        if is_sender and torch.cuda.device_count() > 1:
            device = torch.device("cuda:1")
        shape, generator = (setting.pick(256, 4), PAGE_BYTES), torch.Generator().manual_seed(0)
        self.content = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        self.pool = (self.content * is_sender).to(device)
        self.link = UcxLink(self.pool if self.pool.is_cuda else self.pool.numpy(), True, lambda: enter_device(device))
        self._batches = SimpleQueue()
        self.link.start(self._batches.put)
        self.events = self._events()

    def _events(self):
        while not isinstance(batch := self._batches.get(), Exception):
            yield from batch
        raise batch

    def next_route(self):
        event = next(self.events)
        assert isinstance(event, MessageReceived), event
        return event.route

    def wait_for_pages(self, and_commit):
        missing = len(self.pool) + and_commit
        while missing:
            event = next(self.events)
            assert isinstance(event, MessageReceived) or (isinstance(event, PagesEnded) and not event.error), event
            missing -= len(event.numbers) if isinstance(event, PagesEnded) else 1


def send_when_asked(setting, pipe):
    sender = End(setting, is_sender=True)
    pipe.send(sender.link.address)
    while True:
        route = sender.next_route()
        sender.link.perform([SendPages(route, {page: page for page in range(len(sender.pool))})])
        sender.wait_for_pages(and_commit=False)
        sender.link.perform([SendMessage(route, Commit())])


def time_transfer(setting):
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    sender = processes.Process(target=send_when_asked, args=(setting, theirs), daemon=True)
    sender.start()
    theirs.close()
    receiver, address, transfer_ids = End(setting, is_sender=False), ours.recv(), iter(range(1, 100))

    def transfer():
        route, backwards = Route(address, next(transfer_ids)), tuple(reversed(range(len(receiver.pool))))
        receiver.link.perform([ExpectPages(route, backwards), SendMessage(route, Heartbeat(is_reply=False))])
        receiver.wait_for_pages(and_commit=True)

    seconds, size = setting.seconds(transfer), receiver.pool.nbytes
    assert receiver.pool.cpu().flip(0).equal(receiver.content), "the pages arrived with other bytes"
    receiver.link.close()
    sender.kill()
    measure = f"Transfer of {size >> 20} MiB in 256 KiB pages, against a device copy"
    return [row(measure, size / seconds / 1e9, size / setting.copy_seconds(size) / 1e9, "GB/s")]
