"""Bodies for the router's routes: well-formed ones, and mutations of them."""

import json

from fuzzing import block_bodies
from fuzzing.images import image_url
from fuzzing.mutations import TEXTS, damaged, mutated
from fuzzing.values import retention, schema, some_of, text, tokens

JSON_SCALARS = [10**30, -(10**30), 10**4000, "\ud800", "9" * 30]
# A request that is costly and well-formed would look like a hang.
MOST_LONG_CHOICES = 128


def _constraint(rng):
    grammar = rng.choice(['start: "a"+ | B\nB: /[0-9]{2}/', 'root ::= "a" | "b" root', text(rng)])
    forms = {
        "json": rng.choice([schema(rng), json.dumps(schema(rng))]),
        "regex": rng.choice(["[a-c]{3}", "(a|b)*c", text(rng)]),
        "choice": rng.sample(TEXTS, 3),
        "grammar": grammar,
    }
    form, value = rng.choice(list(forms.items()))
    return rng.choice(
        [
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema(rng)}}},
            {"response_format": {"type": "json_object", "schema": schema(rng)}},
            {"structured_outputs": {form: value}},
            {f"guided_{form}": value},
        ]
    )


def _generating(rng):
    fields = some_of(
        rng,
        n=3,
        temperature=1.5,
        top_p=0.9,
        top_k=5,
        min_p=0.1,
        presence_penalty=1.0,
        frequency_penalty=1.0,
        repetition_penalty=1.2,
        logit_bias={str(token): 50 for token in tokens(rng)[:3]},
        seed=1,
        stop=rng.sample(TEXTS, 2),
        stop_token_ids=tokens(rng),
        stream=True,
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        return_token_ids=True,
        cache_salt="salt",
        kv_cache_retention_config=retention(rng),
        priority=1,
        metadata={"a": "b"},
        skip_special_tokens=False,
        truncate_prompt_tokens=rng.choice([-1, 5]),
    )
    if "stream" not in fields:
        fields |= some_of(rng, prompt_logprobs=2)
    if rng.random() < 0.3:
        fields |= _constraint(rng)
    else:
        fields |= some_of(rng, min_tokens=2, ignore_eos=True)
    return fields | {"max_tokens": rng.choice([2, 8, 40])}


def _parts(rng):
    image = {"type": "image_url", "image_url": {"url": image_url(rng), "detail": "low"}}
    return rng.choices([image, {"type": "text", "text": text(rng)}], k=rng.randint(1, 3))


def _conversation(rng):
    call = {"id": "1", "type": "function", "function": {"name": "f0", "arguments": '{"city": "Oslo"}'}}
    turns = [
        {"role": "developer", "content": text(rng)},
        {"role": "user", "content": [{"type": "text", "text": text(rng)}], "name": "someone"},
        {"role": rng.choice(["user", "user", "system", "assistant", "tool"]), "content": _parts(rng)},
        {"role": "assistant", "content": None, "reasoning_content": text(rng), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": text(rng)},
        {"role": "assistant", "content": text(rng), "reasoning": text(rng), "refusal": text(rng), "annotations": []},
    ]
    functions = [
        {"name": f"f{i}", "parameters": schema(rng, depth=2), **some_of(rng, strict=True)}
        for i in range(rng.randint(1, 2))
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    options = some_of(rng, chat_template_kwargs={"mood": "calm"}, continue_final_message=True)
    options |= some_of(rng, reasoning_effort=rng.choice(["none", "minimal", "xhigh"]), verbosity="low")
    options |= some_of(rng, thinking={"type": rng.choice(["enabled", "disabled"])})
    return {"messages": rng.sample(turns, rng.randint(1, 3)), **options} | rng.choice([{}, {"tools": tools}])


def _completion(rng):
    prompt = rng.choice([text(rng), tokens(rng), [text(rng), tokens(rng)]])
    return {"prompt": prompt, **_generating(rng), **some_of(rng, echo=True, logprobs=2, add_special_tokens=False)}


def _chat(rng):
    body = _conversation(rng) | _generating(rng)
    if "tools" in body:
        named = {"type": "function", "function": {"name": "f0"}}
        allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
        body["tool_choice"] = rng.choice(["auto", "none", "required", named, allowed])
    return body | some_of(rng, logprobs=True, top_logprobs=2, parallel_tool_calls=False)


def _tokenize(rng):
    return rng.choice([{"prompt": text(rng)}, _conversation(rng)]) | some_of(rng, return_token_strs=True)


def _detokenize(rng):
    return {"tokens": tokens(rng), **some_of(rng, model="tiny")}


WELL_FORMED = {
    "/v1/completions": _completion,
    "/v1/chat/completions": _chat,
    "/v1/responses": block_bodies.response,
    "/v1/messages": block_bodies.message,
    "/v1/messages/count_tokens": block_bodies.token_count,
    "/tokenize": _tokenize,
    "/detokenize": _detokenize,
}


def random_body(rng, path):
    body = mutated(rng, WELL_FORMED[path](rng), JSON_SCALARS)
    if _choice_count(body) > MOST_LONG_CHOICES:
        body |= {"max_tokens": 1, "n": 1}
    data = json.dumps(body).encode()
    return damaged(rng, data) if rng.random() < 0.15 else data


def _choice_count(body):
    prompt, n = body.get("prompt"), body.get("n")
    is_batch = isinstance(prompt, list) and not all(type(each) is int for each in prompt)
    return (len(prompt) if is_batch else 1) * (n if type(n) is int and n <= MOST_LONG_CHOICES else 1)
