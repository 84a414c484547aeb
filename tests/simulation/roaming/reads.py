"""Aims faults at reads between peers, and names holders that must refuse."""

from simulation.models import TOKENS_PER_BLOCK
from simulation.roaming.strikes import strike_message, strike_worker
from simulation.world import Observer
from transom.proto.capabilities import Capability
from transom.proto.reads import Holder, PeerRead
from transom.proto.tokens import token_buffer
from transom.proto.transfer import PrefixRequest
from transom.transceiver.link import SendMessage, SendPages


class Reads(Observer):
    def __init__(self, world):
        super().__init__()
        self._world = world
        self._chance = world.clock.random.choice([0, 0, 0.2])
        self._by_transfer = {}
        self._served = []

    def name_any_holder(self, request, worker):
        """Now and then it is one that has had the same tokens, whatever their salt, adapter, images and path were."""
        random = self._world.clock.random
        if request.source or not worker.engine.info.can(Capability.PEER_READS) or random.random() < 0.3:
            return request
        prompt = token_buffer(request.prompt)
        shared = {each: _common_length(prompt, each.client.text) for each in self._served if each.worker is not worker}
        others = [each for each in shared if each.client.tokens and shared[each] >= TOKENS_PER_BLOCK]
        strangers = [each for each in others if each.client.request.salt != request.salt]
        if not strangers and (not others or random.random() < 0.5):
            return request
        earlier = random.choice(strangers or others)
        tokens = shared[earlier] - random.choice([0, 1, 1]) * (shared[earlier] % TOKENS_PER_BLOCK)
        holder = Holder(worker=earlier.worker.engine.describe(), tokens=tokens)
        read = PeerRead(holder=holder, is_forced=True, is_rest_local=random.random() < 0.7)
        return request.model_copy(update={"peer_read": read})

    def on_submitted(self, connection):
        self._served.append(connection)

    def on_action(self, worker, action):
        """A fault comes with the request, with some pages, or with the commit."""
        if not isinstance(action, SendMessage | SendPages):
            return
        world, transfer_id = self._world, action.route.transfer_id
        if isinstance(getattr(action, "message", None), PrefixRequest):
            self._by_transfer[transfer_id] = (worker, world.network.workers[action.route.peer])
        if transfer_id not in self._by_transfer or world.clock.random.random() >= self._chance:
            return
        reader, holder = self._by_transfer.pop(transfer_id)
        pick = world.clock.random.choice
        fault = pick(["kill", "freeze", "reset", "break", "lose", "delay"])
        self.counts["faults at: a read"] += 1
        if fault in ("lose", "delay"):
            strike_message(world, reader, holder, is_lost=fault == "lose")
        elif fault == "break":
            world.network.break_connection(reader, holder)
        else:
            world.clock.after(pick([0, 0.001]), strike_worker, world, pick([reader, holder, holder]), fault)


def _common_length(one, other):
    shorter = min(len(one), len(other))
    return next((index for index in range(shorter) if one[index] != other[index]), shorter)
