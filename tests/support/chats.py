"""Short ways to write the messages and tools of a chat."""


def system(content, **fields):
    return {"role": "system", "content": content, **fields}


def developer(content):
    return {"role": "developer", "content": content}


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, *calls, **fields):
    return {"role": "assistant", "content": content, **({"tool_calls": list(calls)} if calls else {}), **fields}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def tool(name, description=None, **properties):
    """A function whose parameters are all required."""
    function = {"name": name}
    if description:
        function["description"] = description
    if properties:
        function["parameters"] = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": function}
