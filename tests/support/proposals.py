"""Notes what a worker's drafter proposes. A wrong draft changes no answer, so only this shows a drafter's faults."""


class Proposals:
    """It takes the place of a runner's drafter, and passes everything on."""

    def __init__(self, runner):
        self.drafter, runner.drafter = runner.drafter, self
        self._known = {}
        self._made = []

    def propose(self, verified):
        step = verified.step
        self._known |= {setup.slot: list(setup.tokens) for setup in step.setups}
        drafts = self.drafter.propose(verified)
        newest = (verified.positions[verified.last_rows] + 1).tolist()
        for place, (slot, count) in enumerate(zip(step.drafting.slots, step.drafting.to_propose, strict=True)):
            if count:
                self._made.append((self._known[slot], newest[place], drafts[place, :count].tolist()))
        return drafts

    def take(self, text):
        """Those so far for a prompt with its reply: each beginning of the text, and the drafts that followed it."""
        own = [each for each in self._made if text[: len(each[0])] == each[0]]
        self._made = [each for each in self._made if each not in own]
        return [(text[: newest + 1], drafts) for _, newest, drafts in own if newest < len(text)]
