"""Each drafter with its graphs, after a remote prefill. Right answers alone would hide a broken one."""

from support.checkpoints import build_checkpoint, random_prompt
from support.drafter_checkpoints import good_draft_model, good_eagle3, predictable, with_good_mtp
from support.drafts import draft_counts, speculating
from support.pair import Pair
from support.reference import assert_right

TARGETS = {"ngram": "gemma3", "draft_model": "gemma3", "eagle3": "qwen3.5", "mtp": "deepseek-v3"}
DRAFTERS = {"draft_model": good_draft_model, "eagle3": good_eagle3}


def check_answers(setting):
    for method in setting.pick(TARGETS, ["ngram"]):
        check_drafter(setting, method)
    return []


def check_drafter(setting, method):
    folder = setting.folder / f"speculation-{method}"
    model = predictable(build_checkpoint(TARGETS[method], folder / "random"), folder / "target")
    fields = {"prompt_lookup_min": 1} if method == "ngram" else {}
    if method in DRAFTERS:
        fields["model"] = str(DRAFTERS[method](model, folder / "drafter"))
    if method == "mtp":
        model = with_good_mtp(model, folder / "with-mtp")

    # Prompt lookup needs text that comes again.
    start = random_prompt(3)
    text = start + Pair(model).answer(start, max_tokens=12).tokens
    repeated = text + text[:7]
    prompts = [repeated, *map(random_prompt, setting.pick((90, 37), ()))]
    options = speculating(method, drafts=setting.pick(3, 1), **fields)
    pair = Pair(model, device=str(setting.device), backend="triton", max_batch_size=setting.pick(4, 1), **options)
    assert pair.generation.runner.graphs, "no graphs were captured"
    clients = [pair.submit(prompt, max_tokens=setting.pick(40, 5)) for prompt in prompts]
    pair.run()
    assert not pair.failures
    for client in clients:
        assert_right(model, client.prompt, client.answer)
    accepted, rejected = draft_counts(pair.generation)
    assert accepted > rejected / 10, f"{method} had {accepted} drafts accepted, and {rejected} rejected"
