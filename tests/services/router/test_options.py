"""The router's own flags."""

import pytest

from support.checkpoints import edited_copy
from support.scripted import scripted_service
from support.servers import Process, run_transom
from support.templates import template_file


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--api-key=top secret", "--api-key: must be printable ASCII"),
        pytest.param("--api-key=", "not empty", marks=pytest.mark.wide),
        pytest.param("--allowed-origins=example.com", "like https://", marks=pytest.mark.wide),
        pytest.param("--limit-mm-per-prompt=image=4", "must be a JSON object", marks=pytest.mark.wide),
        pytest.param('--limit-mm-per-prompt={"video": 1}', "no other media", marks=pytest.mark.wide),
        pytest.param("--mm-processor-kwargs=[]", "must be a JSON object", marks=pytest.mark.wide),
        pytest.param("--chat-template=absent", "--chat-template absent: ", marks=pytest.mark.wide),
        pytest.param(f"--ssl-keyfile={__file__}", "needs --ssl-certfile", marks=pytest.mark.wide),
        pytest.param(f"--ssl-certfile={__file__}", "must be a PEM certificate", marks=pytest.mark.wide),
    ],
)
def test_a_bad_option_is_named(option, cause):
    result = run_transom("serve", option)
    assert result.returncode and cause in result.stderr and "secret" not in result.stderr


@pytest.fixture
def recommending(tiny, tmp_path):
    """A model whose makers recommend a temperature."""
    model = edited_copy(tiny("gemma3"), tmp_path / "model", max_position_embeddings=999)
    (model / "generation_config.json").write_text('{"temperature": 0.25}')
    return model


@pytest.mark.wide
@pytest.mark.parametrize("api_servers", [1, 2])
def test_the_text_options_hold_in_every_process(recommending, monkeypatch, api_servers):
    # A forked router may not have children.
    monkeypatch.setattr("support.scripted.Forked", Process)
    options = ["--generation-config=auto", "--reasoning-parser=none", "--tool-call-parser=mistral"]
    template = f"--chat-template={template_file('qwen3')}"
    with scripted_service(recommending, template, *options, f"--api-server-count={api_servers}") as service:
        service.worker.script = "<think>Hm.</think>[TOOL_CALLS]now[ARGS]{}"
        # A body with so many brackets goes to a preprocessor process.
        for labels in ({}, {"metadata": [[]] * 100}):
            chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "now"}}]}
            message = service.post("/v1/chat/completions", **chat, **labels).json()["choices"][0]["message"]
            assert message["content"] == "<think>Hm.</think>"
            assert [call["function"]["name"] for call in message["tool_calls"]] == ["now"]
            service.post("/v1/completions", prompt="Hi", **labels)
        service.post("/v1/responses", input="Hi")
        service.post("/v1/messages", model=service.model, messages=chat["messages"], max_tokens=9)
        assert [request.sampling.temperature for request in service.worker.requests] == [0.25] * 6


@pytest.mark.wide
def test_the_generation_config_is_used_only_on_request(recommending):
    with scripted_service(recommending) as service:
        service.worker.script = "Hello"
        service.post("/v1/completions", prompt="Hi")
        assert service.worker.requests[-1].sampling.temperature == 1


@pytest.mark.wide
def test_a_bad_generation_config_stops_the_start(recommending):
    (recommending / "generation_config.json").write_text('{"top_p": 95}')
    result = run_transom("serve", recommending, "--port=0", "--generation-config=auto")
    assert result.returncode and "generation_config.json: top_p: " in result.stderr and "Traceback" not in result.stderr
