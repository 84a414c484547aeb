"""Chats on real fleets, in which each turn computes little more than its new tokens, whichever workers get it."""

import signal
import string
from contextlib import ExitStack, contextmanager

import pytest

from support.chats import assistant, user
from support.checkpoints import edited_copy, random_prompt
from support.layout_checks import started
from support.layout_pairs import LayoutPair
from support.reference import assert_right
from support.servers import ALWAYS_REMOTE, TINY, Forked, Service, metrics
from support.waiting import eventually

pytestmark = pytest.mark.wide

BLOCK = 4
TURNS = 10
REPLY_TOKENS = 21
QUESTION_TOKENS = 11
# A past reply loses its last three characters, as it might lose a stop string.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content[:-3] if m.role == 'assistant' else m.content }}\n{% endfor %}"
    "assistant:"
)


class Fleet:
    """Two workers of each role, on which a test starts routers."""

    def __init__(self, stack, model):
        self._stack = stack
        self._model = model
        roles = ("context", "context", "generation", "generation")
        self.workers = [stack.enter_context(Forked(role, model, "--port=0", *TINY)) for role in roles]
        self._urls = {worker: worker.wait_for(r"ready at (\S+)")[1] for worker in self.workers}
        self._url_flags = [f"--{role}-url={url}" for role, url in zip(roles, self._urls.values(), strict=True)]
        self._last_metrics = {}
        self.silent = set()

    def router(self, *options, workers=4):
        process = self._stack.enter_context(
            Forked("router", self._model, "--port=0", *self._url_flags[:workers], *options)
        )
        service = Service(process.wait_for(r"listening at (\S+)")[1])
        eventually(lambda: all(worker["ready"] for worker in service.workers()), "all workers are ready")
        return service

    def by_worker(self, *key):
        """A worker that is dead or frozen counts with its last values."""
        self._last_metrics |= {each: metrics(url) for each, url in self._urls.items() if each not in self.silent}
        return [self._last_metrics[worker][key] for worker in self.workers]

    def computed(self):
        return sum(self.by_worker("prefill_tokens_total"))

    def reads(self, outcome):
        return self.by_worker("kv_peer_reads_total", outcome)


@contextmanager
def fleet_of(model, folder):
    with ExitStack() as stack:
        fleet = Fleet(stack, edited_copy(model, folder / "model", max_position_embeddings=1024))
        yield fleet
        assert not any("Traceback" in worker.output for worker in fleet.workers)


def chat_by_tokens(fleet, service, seed, before_turn=lambda turn: None):
    """Returns each turn's answer, and how many tokens it computed beyond its new ones."""
    history, answers, excess = [], [], []
    for turn in range(TURNS):
        before_turn(turn)
        prompt = history + random_prompt(QUESTION_TOKENS, seed * TURNS + turn)
        before = fleet.computed()
        answers.append(service.answer(prompt, REPLY_TOKENS, extra_body=fields(f"chat {seed}")))
        excess.append(fleet.computed() - before - QUESTION_TOKENS)
        history = prompt + answers[-1].tokens
    return answers, excess


def answers_without_reuse(service, seed):
    history, answers = [], []
    for turn in range(TURNS):
        prompt = history + random_prompt(QUESTION_TOKENS, seed * TURNS + turn)
        answers.append(service.answer(prompt, REPLY_TOKENS, extra_body=fields(f"alone {seed} {turn}")))
        history = prompt + answers[-1].tokens
    return answers


def fields(salt):
    return {"ignore_eos": True, "return_token_ids": True, "cache_salt": salt}


def chat_by_messages(fleet, service):
    """Replies are made of letters, so that their text has the same tokens in the next prompt."""
    letters = service.post("/tokenize", prompt=string.ascii_lowercase, add_special_tokens=False).json()["tokens"]
    settings = {"model": service.model, "temperature": 0, "max_tokens": REPLY_TOKENS}
    settings["logit_bias"] = dict.fromkeys(map(str, letters), 100)
    messages, excess, known_tokens = [], [], 0
    for turn in range(TURNS):
        messages.append(user(f"Question {turn}?"))
        before = fleet.computed()
        reply = service.client.chat.completions.create(messages=messages, **settings)
        excess.append(fleet.computed() - before - (reply.usage.prompt_tokens - known_tokens))
        known_tokens = reply.usage.total_tokens - 3
        messages.append(assistant(reply.choices[0].message.content))
    return excess


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
def test_each_turn_computes_its_new_tokens_and_at_most_two_blocks_more(tiny, tmp_path, name):
    template = tmp_path / "template.jinja"
    template.write_text(TEMPLATE)
    with fleet_of(tiny(name), tmp_path) as fleet:
        taking_turns = fleet.router(ALWAYS_REMOTE, "--routing=round-robin")
        answers, excess = chat_by_tokens(fleet, taking_turns, seed=1)
        assert max(excess) <= 2 * BLOCK, str(excess)
        assert min(fleet.reads("committed")[:2]) >= TURNS // 2 - 1
        assert answers == answers_without_reuse(taking_turns, seed=1)
        _, excess = chat_by_tokens(fleet, fleet.router(), seed=2)
        assert max(excess) <= 2 * BLOCK, str(excess)

        # The workers will now have timed enough reads to judge the link, and a test must not depend on its speed.
        forced = (ALWAYS_REMOTE, "--peer-reads=always")
        excess = chat_by_messages(fleet, fleet.router(*forced, "--routing=round-robin", f"--chat-template={template}"))
        assert max(excess) <= 2 * BLOCK, str(excess)

        by_cache = fleet.router(*forced, workers=3)
        at_start = fleet.by_worker("prefill_tokens_total")

        def kill_the_context_worker(turn):
            if turn == TURNS // 2:
                so_far = fleet.by_worker("prefill_tokens_total")
                busiest = fleet.workers[max((0, 1), key=lambda index: so_far[index] - at_start[index])]
                fleet.silent.add(busiest)
                busiest.kill()

        answers, excess = chat_by_tokens(fleet, by_cache, seed=3, before_turn=kill_the_context_worker)
        assert max(excess) <= 2 * BLOCK, str(excess)
        assert answers == answers_without_reuse(by_cache, seed=3)
        assert not any(fleet.reads("failed") + fleet.reads("timed_out"))


def test_reads_can_be_turned_off_and_a_frozen_holder_fails_nothing(tiny, tmp_path):
    with fleet_of(tiny("gemma3"), tmp_path) as fleet:
        without_reads = fleet.router(ALWAYS_REMOTE, "--peer-reads=never", workers=3)
        _, excess = chat_by_tokens(fleet, without_reads, seed=1)
        assert min(excess[1:]) >= REPLY_TOKENS and not any(fleet.reads("committed"))

        service = fleet.router(ALWAYS_REMOTE, "--routing=round-robin", "--worker-timeout=60")
        prompt = random_prompt(60)
        prompt += service.answer(prompt, 40).tokens + random_prompt(5, seed=1)
        holder = fleet.workers[2]  # It has had the first turn of round-robin.
        fleet.computed()
        fleet.silent.add(holder)
        holder.send_signal(signal.SIGSTOP)
        answer = service.answer(prompt)
        holder.send_signal(signal.SIGCONT)
        assert sum(fleet.reads("timed_out")) == 1
        assert not any(fleet.by_worker("remote_prefill_failures_total"))
        assert answer == service.answer(prompt, extra_body=fields("alone"))
        service.assert_clean()


@pytest.mark.parametrize(
    "pair",
    [LayoutPair("gemma3", "tp=2 block=16", "cp=2 block=4"), LayoutPair("qwen3.5", "pp=2 block=4", "cp=2 block=16")],
    ids=str,
)
def test_a_reply_is_read_between_unequal_layouts(tiny, pair):
    model = tiny(pair.model)
    with started(pair, model, "--threads=1", "--backend=cpu") as service:
        prompt = random_prompt(37)
        for turn in range(3):
            answer = service.answer(prompt, 30)
            assert_right(model, prompt, answer)
            prompt = prompt + answer.tokens + random_prompt(9, turn)
        context = metrics(service.worker_url("context"))
        assert context["kv_peer_reads_total", "committed"] == 2
        assert context["prefill_tokens_total",] == 36 + 2 * 9
        service.assert_clean()
