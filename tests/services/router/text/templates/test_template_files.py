"""Templates that are missing, broken, or more than one."""

import copy

import pytest

from support.chats import system, tool, user
from support.templates import template_of
from transom import TransomError
from transom.services.router.errors import ApiError
from transom.services.router.text.templates import Chat, ChatTemplates, read_template


def with_templates(tokenizer, templates):
    changed = copy.copy(tokenizer)
    changed.pretrained = copy.copy(tokenizer.pretrained)
    changed.pretrained.chat_template = templates
    return ChatTemplates(changed)


def test_a_model_without_a_template_says_so(bytewise):
    templates = with_templates(bytewise, None)
    assert not templates.has_template
    with pytest.raises(ApiError, match="no chat template"):
        templates.render(Chat([user("Hi")]))


def test_a_chat_with_tools_gets_the_template_for_those(bytewise):
    templates = with_templates(bytewise, {"default": template_of("gemma2"), "tool_use": template_of("llama3")})
    assert "<start_of_turn>" in templates.render(Chat([user("Hi")]))
    assert "<|eot_id|>" in templates.render(Chat([user("Hi")], [tool("now")]))
    assert templates.reply_format(has_tools=True) != templates.reply_format(has_tools=False)


def test_a_template_that_needs_a_variable_gets_its_messages_unchanged(render):
    template = "{{ mood + '!' }}{% for m in messages %}{{ m.role }}:{{ m.content }} {% endfor %}"
    messages = [system("A"), system("B"), user("C"), user("D")]
    assert render(template, *messages, template_kwargs={"mood": "Go"}) == "Go!system:A system:B user:C user:D "
    with pytest.raises(ApiError, match="template refused the messages: 'mood' is undefined"):
        render(template, *messages)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"\n{% if messages %}", "line 2"), (b"", "not a Jinja template"), (b"\xff", "UTF-8")]
)
def test_a_bad_template_file_is_named(tmp_path, content, cause):
    (file := tmp_path / "chat.jinja").write_bytes(content)
    with pytest.raises(TransomError, match=cause):
        read_template(file)


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3"])
def test_a_file_that_was_saved_on_windows_is_the_same_template(tmp_path, family):
    (file := tmp_path / "chat.jinja").write_text(template_of(family), encoding="utf-8-sig", newline="\r\n")
    assert read_template(file) == template_of(family)
