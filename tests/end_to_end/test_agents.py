"""SDKs and agent frameworks each run a loop of two tool calls against `transom serve`, with the reciting model.

The frameworks are imported by their own tests, since they would add seconds to the collection of `make test`.
"""

import json
import socket
from typing import NamedTuple

import anthropic
import openai
import pytest

from support.block_apis import CITY, KEY, call, thought
from support.reciting import SERVING, TOKENS_PER_BLOCK, save_reciter, small_tokenizer
from support.servers import served
from support.templates import template_of

pytestmark = pytest.mark.wide

QUESTION = "What should I pack?"
ANSWER = "Take a coat, and 300 kroner."
SCRIPT = {
    "pack?": thought("First the weather.") + call("weather", city="Tromsø"),
    "drizzle": thought("Now the money.") + "It is wet.\n" + call("prices", city="Tromsø"),
    "dear!": thought("That is all.") + ANSWER,
}
RESULTS = {"weather": "drizzle", "prices": "dear!"}


class Turn(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int


class Trip:
    """One loop's tools and record. Its `instructions` differ from all others', so no other loop's KV serves it."""

    def __init__(self, instructions):
        self.instructions = instructions
        self.calls = []
        self.turns = []

    def run(self, name, city):
        self.calls.append((name, city))
        return RESULTS[name]

    def functions(self):
        def weather(city: str) -> str:
            """Tell the weather."""
            return self.run("weather", city)

        def prices(city: str) -> str:
            """Tell the prices."""
            return self.run("prices", city)

        return [weather, prices]

    def assert_ended_in(self, answer):
        assert (self.calls, answer) == ([("weather", "Tromsø"), ("prices", "Tromsø")], ANSWER)
        first, second, third = self.turns
        assert first.cached_tokens < first.prompt_tokens - TOKENS_PER_BLOCK
        for earlier, later in ((first, second), (second, third)):
            # A reply's last token has no KV.
            computed = earlier.prompt_tokens + earlier.reply_tokens - 1
            assert computed - TOKENS_PER_BLOCK < later.cached_tokens <= computed, self.turns


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    tokenizer = small_tokenizer(
        SCRIPT.values(), template_of("qwen3"), "<|im_end|>", ["<|im_start|>"], plain_markers=tags
    )
    model = save_reciter(tmp_path_factory.mktemp("reciter"), SCRIPT, tokenizer)
    # Only the generation worker has a reply's KV. It prefills the later turns, and the context worker the first.
    options = ["--max-local-prefill-length=64", "--served-model-name=tiny", f"--api-key={KEY}"]
    with served(model, *SERVING, *options, access=[KEY]) as service:
        yield service


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Keep the libraries from every other host, and fail if they try one."""
    others = []
    look_up = socket.getaddrinfo

    def look_up_loopback(host, *rest, **settings):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise socket.gaierror(f"{host} is not the server under test")
        return look_up(host, *rest, **settings)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_loopback)
    yield
    assert not others


@pytest.fixture
def trip(request):
    return Trip(f"{request.node.name}: you help travellers.")


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def is_streamed(request):
    return request.param


@pytest.fixture
async def async_openai(reciter):
    async with openai.AsyncOpenAI(base_url=f"{reciter.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def test_openais_sdk_with_chat(reciter, trip, is_streamed):
    completions = reciter.client.chat.completions
    tools = [{"type": "function", "function": {"name": name, "parameters": CITY, "strict": True}} for name in RESULTS]
    messages = [{"role": "system", "content": trip.instructions}, {"role": "user", "content": QUESTION}]
    for _ in SCRIPT:
        fields = {"model": "tiny", "messages": messages, "tools": tools}
        if is_streamed:
            with completions.stream(**fields, stream_options={"include_usage": True}) as stream:
                completion = stream.get_final_completion()
        else:
            completion = completions.create(**fields)
        usage, message = completion.usage, completion.choices[0].message
        trip.turns.append(Turn(usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens))
        messages.append(message)
        for each in message.tool_calls or []:
            result = trip.run(each.function.name, **json.loads(each.function.arguments))
            messages.append({"role": "tool", "tool_call_id": each.id, "content": result})
    trip.assert_ended_in(message.content)


def test_openais_sdk_with_responses(reciter, trip, is_streamed):
    responses = reciter.client.responses
    tools = [{"type": "function", "name": name, "parameters": CITY, "strict": True} for name in RESULTS]
    items = [{"role": "user", "content": QUESTION}]
    for _ in SCRIPT:
        fields = {"model": "tiny", "instructions": trip.instructions, "input": items, "tools": tools}
        if is_streamed:
            with responses.stream(**fields) as stream:
                response = stream.get_final_response()
        else:
            response = responses.create(**fields)
        usage = response.usage
        trip.turns.append(Turn(usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens))
        items += response.output
        for each in response.output:
            if each.type == "function_call":
                result = trip.run(each.name, **json.loads(each.arguments))
                items.append({"type": "function_call_output", "call_id": each.call_id, "output": result})
    trip.assert_ended_in(response.output_text)


def test_anthropics_sdk_with_its_tool_runner(reciter, trip, is_streamed):
    with anthropic.Anthropic(base_url=reciter.url, api_key=KEY, max_retries=0) as client:
        runner = client.beta.messages.tool_runner(
            model="tiny",
            max_tokens=200,
            system=trip.instructions,
            messages=[{"role": "user", "content": QUESTION}],
            tools=[anthropic.beta_tool(function) for function in trip.functions()],
            stream=is_streamed,
            max_iterations=len(SCRIPT),
        )
        for step in runner:
            message = step.get_final_message() if is_streamed else step
            usage = message.usage
            cached = usage.cache_read_input_tokens
            trip.turns.append(Turn(usage.input_tokens + cached, cached, usage.output_tokens))
    trip.assert_ended_in(message.content[-1].text)


@pytest.mark.parametrize("api", ["responses", "chat"])
async def test_the_openai_agents_sdk(async_openai, trip, is_streamed, api):
    import agents

    agents.set_tracing_disabled(True)
    if api == "responses":
        model = agents.OpenAIResponsesModel("tiny", async_openai)
    else:
        # Unless it is told to, it sends thoughts back only to DeepSeek's models.
        model = agents.OpenAIChatCompletionsModel("tiny", async_openai, should_replay_reasoning_content=lambda _: True)
    agent = agents.Agent(
        name="Guide",
        instructions=trip.instructions,
        model=model,
        model_settings=agents.ModelSettings(include_usage=True),
        tools=[agents.function_tool(function) for function in trip.functions()],
    )
    if is_streamed:
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, QUESTION)
    for response in result.raw_responses:
        usage = response.usage
        trip.turns.append(Turn(usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens))
    trip.assert_ended_in(result.final_output)


@pytest.mark.parametrize("api", ["responses", "chat", "messages"])
async def test_pydantic_ai(reciter, async_openai, trip, is_streamed, api):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    async def read_all(context, events):
        async for _ in events:
            pass

    model_type = {"responses": OpenAIResponsesModel, "chat": OpenAIChatModel, "messages": AnthropicModel}[api]
    if api == "messages":
        provider = AnthropicProvider(base_url=reciter.url, api_key=KEY)
    else:
        provider = OpenAIProvider(openai_client=async_openai)
    agent = Agent(model_type("tiny", provider=provider), instructions=trip.instructions, tools=trip.functions())
    async with agent:
        result = await agent.run(QUESTION, event_stream_handler=read_all if is_streamed else None)
    usages = [message.usage for message in result.all_messages() if message.kind == "response"]
    trip.turns += [Turn(usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) for usage in usages]
    trip.assert_ended_in(result.output)


def test_a_schema_overrules_the_model_but_not_its_thought(reciter):
    schema = {"properties": {"city": {"const": "Oslo"}}, "required": ["city"], "additionalProperties": False}
    text_format = {"type": "json_schema", "schema": {"type": "object", **schema}}
    question = [{"role": "user", "content": "dear!"}]
    reasoning, answer = reciter.post("/v1/responses", input=question, text={"format": text_format}).json()["output"]
    assert (reasoning["content"][0]["text"], answer["content"][0]["text"]) == ("That is all.", '{"city": "Oslo"}')
    reply = reciter.post("/v1/messages", messages=question, max_tokens=99, output_config={"format": text_format})
    thinking, answer = reply.json()["content"]
    assert (thinking["thinking"], answer["text"]) == ("That is all.", '{"city": "Oslo"}')


def test_a_forced_call_overrules_the_model(reciter):
    question = [{"role": "user", "content": "dear!"}]
    function = {"type": "function", "name": "book", "strict": True}
    tools = [{"type": "namespace", "name": "trips", "tools": [function]}]
    response = reciter.post(
        "/v1/responses", input=question, tools=tools, tool_choice={"type": "function", "name": "book"}
    )
    made = response.json()["output"][-1]
    assert (made["namespace"], made["name"], made["arguments"]) == ("trips", "book", "{}")
    tool = {"name": "book", "input_schema": {"type": "object", "additionalProperties": False}}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    message = reciter.post("/v1/messages", messages=question, max_tokens=99, tools=[tool], tool_choice=choice).json()
    assert (message["stop_reason"], message["content"][-1]["name"]) == ("tool_use", "book")
