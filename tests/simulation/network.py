"""UCX at its worst. Things are delayed, reordered and lost, and a page is read when it lands, not when it is sent."""

from dataclasses import dataclass

from transom.transceiver import link
from transom.transceiver.link import Route


@dataclass
class Expected:
    route: Route
    pages: dict
    landing: int = 0
    is_stopping: bool = False


class Network:
    def __init__(self, clock, loss_rate):
        self.clock, self.loss_rate = clock, loss_rate
        self.workers, self.cut, self.expected, self.sends = {}, set(), {}, {}

    def join(self, worker):
        self.workers[worker.address] = worker
        self.expected[worker], self.sends[worker] = {}, {}

    def on_death(self, dead):
        for worker in self.workers.values():
            if self.clock.random.random() < 0.7:  # a host that loses power says nothing
                self.clock.after(self.clock.latency(), worker.do, self._disconnect, worker, dead.address, "it died")

    def perform(self, worker, action):
        match action:
            case link.SendMessage(route, message):
                event = link.MessageReceived(Route(worker.address, route.transfer_id), message)
                self._send(worker, route, self.workers[route.peer].tell, event)
            case link.SendPages(route, pages) if not worker.memory:
                # Where contents are not tracked, pages just arrive, together.
                back, numbers = Route(worker.address, route.transfer_id), tuple(pages)
                self.clock.after(0.005, self.workers[route.peer].tell, link.PagesEnded(back, numbers))
                self.clock.after(0.005, worker.tell, link.PagesEnded(route, numbers))
            case link.SendPages(route, pages):
                for number, (page, *_) in pages.items():
                    self.sends[worker][route, number] = None
                    peer = self.workers[route.peer]
                    self._send(worker, route, peer.do, self._announce, peer, worker, route, number, page)
            case link.ExpectPages(route, pages):
                self.expected[worker][route.transfer_id] = Expected(route, dict(enumerate(pages)))
            case link.StopExpecting(route):
                expected = self.expected[worker][route.transfer_id]
                expected.pages, expected.is_stopping = {}, True
                self._drain(worker, expected)
            case link.Disconnect(peer, reason):
                self._disconnect(worker, peer, reason)

    def _send(self, worker, route, *arrival):
        if not {worker.address, route.peer} & self.cut and self.clock.random.random() >= self.loss_rate:
            self.clock.after(self.clock.latency(), *arrival)

    def _announce(self, receiver, sender, route, number, source):
        expected = self.expected[receiver].get(route.transfer_id)
        if expected is None or number not in expected.pages:
            return self._end_send(sender, route, number, None)
        expected.landing += 1
        landing = (receiver, sender, expected, number, source, expected.pages.pop(number).page)
        self.clock.after(self.clock.latency(), receiver.do, self._land, *landing)

    def _land(self, receiver, sender, expected, number, source, target):
        error = "it broke" if sender.is_dead or self.clock.random.random() < self.loss_rate else None
        if receiver.memory:
            receiver.memory.device[target] = {} if error else dict(sender.memory.device[source])
        expected.landing -= 1
        receiver.engine.on_link_event(link.PagesEnded(expected.route, (number,), error), self.clock.now)
        self._end_send(sender, Route(receiver.address, expected.route.transfer_id), number, error)
        self._drain(receiver, expected)
        receiver.loop.notify()

    def _end_send(self, sender, route, number, error):
        if self.sends[sender].pop((route, number), False) is None:
            self.clock.after(self.clock.latency(), sender.tell, link.PagesEnded(route, (number,), error))

    def _drain(self, worker, expected):
        if (
            expected.is_stopping
            and not expected.landing
            and self.expected[worker].pop(expected.route.transfer_id, None)
        ):
            self.clock.after(0, worker.tell, link.Drained(expected.route))

    def _disconnect(self, worker, peer, reason):
        self.clock.after(0, worker.tell, link.PeerLost(peer, reason))
        for route, number in [send for send in self.sends[worker] if send[0].peer == peer]:
            self._end_send(worker, route, number, "cancelled")
