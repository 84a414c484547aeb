"""Bodies for the router's routes: well-formed ones, and mutations of them."""

import json

from fuzzing.mutations import NUMBERS, TEXTS, damaged, mutated, odd_size
from support.checkpoints import VOCAB

JSON_SCALARS = [10**30, -(10**30), 10**4000, "\ud800", "9" * 30]
# A request that is costly and well-formed would look like a hang.
MOST_LONG_CHOICES = 128


def schema(rng, depth=0):
    """Draw a JSON schema. Its references stay within it."""
    match rng.randrange(10 if depth < 3 else 6):
        case 0:
            return {"type": rng.choice(["string", "integer", "number", "boolean", "null", "object", "array"])}
        case 1:
            bound = rng.choice(["minimum", "maximum", "exclusiveMinimum", "multipleOf"])
            return {"type": rng.choice(["integer", "number"]), bound: rng.choice(NUMBERS)}
        case 2:
            pattern = rng.choice(["a+", "^(a|b)*c$", "(", "(a{99}){99}", "(a*)*b", "\\p{L}{500}", "[^\\s\\S]", "(?=a)"])
            return {"type": "string", "pattern": pattern}
        case 3:
            keyword = rng.choice([{"format": "date"}, {"minLength": odd_size(rng)}, {"maxLength": odd_size(rng)}])
            return {"type": "string", **keyword}
        case 4:
            return rng.choice([{"enum": rng.sample(TEXTS, 3)}, {"const": rng.choice(TEXTS)}])
        case 5:
            return {"$ref": rng.choice(["#", "#/$defs/d0", "#/properties/p0", "#/nowhere"])}
        case 6:
            return {"type": "array", "items": schema(rng, depth + 1), "minItems": odd_size(rng)}
        case 7:
            return {rng.choice(["anyOf", "oneOf", "allOf"]): [schema(rng, depth + 1) for _ in range(rng.randrange(4))]}
        case 8:
            count = min(odd_size(rng), 3000)
            links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(count)}
            return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": schema(rng, depth + 1)}}
        case _:
            properties = {f"p{i}": schema(rng, depth + 1) for i in range(rng.randrange(4))}
            return {"type": "object", "properties": properties, "required": list(properties)[: rng.randrange(4)]}


def _some_of(rng, **fields):
    return {name: value for name, value in fields.items() if rng.random() < 0.25}


def _tokens(rng):
    return rng.choices(range(VOCAB), k=rng.randint(1, 40))


def _text(rng):
    return "".join(rng.choices(TEXTS, k=rng.randint(1, 5)))


def _generating(rng):
    fields = _some_of(
        rng,
        n=3,
        temperature=1.5,
        top_p=0.9,
        top_k=5,
        min_p=0.1,
        presence_penalty=1.0,
        frequency_penalty=1.0,
        repetition_penalty=1.2,
        logit_bias={str(token): 50 for token in _tokens(rng)[:3]},
        seed=1,
        stop=rng.sample(TEXTS, 2),
        stop_token_ids=_tokens(rng),
        stream=True,
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        return_token_ids=True,
        cache_salt="salt",
        priority=1,
        metadata={"a": "b"},
    )
    if rng.random() < 0.25:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema(rng)}}
    else:
        fields |= _some_of(rng, min_tokens=2, ignore_eos=True)
    return fields | {"max_tokens": rng.choice([2, 8, 40])}


def _conversation(rng):
    call = {"id": "1", "type": "function", "function": {"name": "f0", "arguments": '{"city": "Oslo"}'}}
    turns = [
        {"role": "developer", "content": _text(rng)},
        {"role": "user", "content": [{"type": "text", "text": _text(rng)}], "name": "someone"},
        {"role": "assistant", "content": None, "reasoning_content": _text(rng), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": _text(rng)},
    ]
    functions = [{"name": f"f{i}", "parameters": schema(rng, depth=2)} for i in range(rng.randint(1, 2))]
    tools = [{"type": "function", "function": function} for function in functions]
    options = _some_of(rng, chat_template_kwargs={"mood": "calm"}, continue_final_message=True)
    return {"messages": rng.sample(turns, rng.randint(1, 3)), **options} | rng.choice([{}, {"tools": tools}])


def _completion(rng):
    prompt = rng.choice([_text(rng), _tokens(rng), [_text(rng), _tokens(rng)]])
    return {"prompt": prompt, **_generating(rng), **_some_of(rng, echo=True, logprobs=2, add_special_tokens=False)}


def _chat(rng):
    body = _conversation(rng) | _generating(rng)
    if "tools" in body:
        body["tool_choice"] = rng.choice(["auto", "none", "required", {"type": "function", "function": {"name": "f0"}}])
    return body | _some_of(rng, logprobs=True, top_logprobs=2, parallel_tool_calls=False)


def _tokenize(rng):
    return rng.choice([{"prompt": _text(rng)}, _conversation(rng)]) | _some_of(rng, return_token_strs=True)


def _detokenize(rng):
    return {"tokens": _tokens(rng), **_some_of(rng, model="tiny")}


WELL_FORMED = {
    "/v1/completions": _completion,
    "/v1/chat/completions": _chat,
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
