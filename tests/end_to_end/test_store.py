"""A new fleet finds in a real store what a killed one had served."""

import pytest

from support.checkpoints import random_prompt
from support.servers import TINY, metrics, started_apart
from support.store import stored_entries
from support.waiting import PATIENCE_SECONDS, eventually

PROMPT = random_prompt(106)


@pytest.mark.wide
@pytest.mark.parametrize(("name", "entries"), [("gemma3", {"full": 10, "10": 4}), ("qwen3.5", {"state": 4})])
def test_a_new_fleet_of_another_layout_finds_what_a_killed_one_served(tiny, valkey, name, entries):
    options = [*TINY, "--kv-cache-size=4MiB", f"--kv-store={valkey.url}", f"--kv-store-timeout={PATIENCE_SECONDS}"]

    def ask(service, prompt, max_tokens):
        completion = service.complete(prompt, max_tokens, logprobs=0)
        choice = completion.choices[0]
        return choice.token_ids, choice.logprobs.token_logprobs, completion.usage.prompt_tokens_details.cached_tokens

    def has_all():
        labels = [label for _, label in stored_entries(valkey)]
        return all(labels.count(label) >= count for label, count in entries.items())

    def is_quiet(service):
        return not any(metrics(worker["url"])["kv_store_unwritten_bytes",] for worker in service.workers())

    with started_apart(tiny(name), *options, "--tokens-per-block=32") as old:
        tokens, logprobs, cached = ask(old, PROMPT, 41)
        assert cached == 0
        eventually(lambda: has_all() and is_quiet(old), "the reply is stored")
        for process in old.processes.values():
            process.kill()

    stages = {"context": ["--pipeline-parallel-size=2"]}
    with started_apart(tiny(name), *options, "--tokens-per-block=16", role_options=stages) as new:
        *answer, cached = ask(new, PROMPT, 41)
        assert answer == [tokens, logprobs]
        # A context worker runs at least one token, and so goes back to the snapshot before the last.
        assert cached == (104 if name == "gemma3" else 106 - 32)
        context = metrics(new.worker_url("context"))
        assert context["kv_reused_blocks_total", "store"] > 0
        assert context["kv_store_lookups_total", "hit"] == context["kv_store_reads_total", "complete"] == 1
        new.assert_clean()
