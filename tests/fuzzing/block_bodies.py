"""Well-formed bodies for Responses and Messages."""

from fuzzing.images import image_url
from fuzzing.mutations import TEXTS
from fuzzing.values import retention, schema, some_of, text
from transom.services.router.api.blocks.packed_thoughts import pack_thought


def _generating(rng):
    fields = some_of(
        rng, temperature=1.5, top_p=0.9, top_k=5, seed=1, cache_salt="salt", priority=1, metadata={"a": "b"}
    )
    fields |= some_of(rng, kv_cache_retention_config=retention(rng))
    return fields | rng.choice([{}, {"stream": True}]) | rng.choice([{}, {}, {"ignore_eos": True, "min_tokens": 2}])


def response(rng):
    image = {"type": "input_image", "image_url": image_url(rng), "detail": "auto"}
    items = [
        {"role": "developer", "content": text(rng)},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text(rng)}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text(rng)}]},
        {"type": "reasoning", "summary": [], "encrypted_content": pack_thought(text(rng))},
        {"role": "assistant", "status": "incomplete", "content": [{"type": "output_text", "text": text(rng)}]},
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": '{"city": "Oslo"}'},
        {"type": "function_call_output", "call_id": "1", "output": rng.choice([text(rng), [image]])},
        {"role": "user", "content": [image, {"type": "input_text", "text": text(rng)}]},
    ]
    body = {"input": rng.choice([text(rng), rng.sample(items, 3)]), "max_output_tokens": rng.choice([2, 8, 40])}
    if rng.random() < 0.5:
        function = {"type": "function", "name": "f", "parameters": schema(rng, depth=2), **some_of(rng, strict=True)}
        group = {"type": "namespace", "name": "n", "description": text(rng), "tools": [function]}
        named = {"type": "function", "name": "f"}
        allowed = {"type": "allowed_tools", "mode": "required", "tools": [named, {"type": "namespace", "name": "n"}]}
        choice = rng.choice(["auto", "none", "required", named, allowed])
        body |= {"tools": [rng.choice([function, group])], "tool_choice": choice}
    options = some_of(
        rng,
        instructions=text(rng),
        text={"format": {"type": "json_schema", "name": "x", "schema": schema(rng)}, "verbosity": "low"},
        reasoning={"effort": "none", "summary": "auto"},
        include=["reasoning.encrypted_content"],
        parallel_tool_calls=False,
        stop=rng.sample(TEXTS, 2),
    )
    return body | options | _generating(rng)


def token_count(rng):
    words = {"type": "text", "text": text(rng), "cache_control": {"type": "ephemeral"}}
    thinking = {"type": "thinking", "thinking": "", "signature": pack_thought(text(rng))}
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"city": "Oslo"}}
    found = {"type": "tool_reference", "tool_name": "f"}
    url = image_url(rng)
    encoded = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    images = rng.choice([[], [{"type": "image", "source": rng.choice([encoded, {"type": "url", "url": url}])}]])
    result = {"type": "tool_result", "tool_use_id": "1", "content": [words, found, *images], "is_error": True}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}
    messages = [
        {"role": "user", "content": text(rng)},
        {"role": "assistant", "content": [thinking, words, use]},
        {"role": "user", "content": [result, *images, words]},
        {"role": "system", "content": [words, removal], "clear_at": "next_user_message"},
        {"role": "assistant", "content": text(rng)},
    ]
    body = {"messages": rng.sample(messages, rng.randint(1, 3))}
    if rng.random() < 0.5:
        tool = {"name": "f", "input_schema": schema(rng, depth=2)}
        tool |= some_of(rng, strict=True, defer_loading=True, input_examples=[{"city": "Oslo"}])
        choices = [{"type": "auto", "disable_parallel_tool_use": True}, {"type": "any"}, {"type": "tool", "name": "f"}]
        body |= {"tools": [tool], "tool_choice": rng.choice(choices)}
    return body | some_of(
        rng,
        system=[words],
        thinking={"type": "enabled", "budget_tokens": 1024, "display": "omitted"},
        output_config={"effort": "max", "format": {"type": "json_schema", "schema": schema(rng)}},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )


def message(rng):
    limits = {"max_tokens": rng.choice([2, 8, 40]), **some_of(rng, stop_sequences=rng.sample(TEXTS, 2))}
    return token_count(rng) | limits | _generating(rng)
