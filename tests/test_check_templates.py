"""The round trip of `check_templates.py`, on our own templates and on some that are broken."""

import pytest

from check_templates import main
from support.templates import FAMILIES, template_of
from template_check.round_trip import check_template

# Why a reply with calls is not all written again.
LOSES_SOME = {
    "deepseek-r1": "it drops thoughts",
    "deepseek-v3.1": "it drops thoughts",
    "gemma4": "it drops the empty thought of its own prompt",
    "llama3": "a second call gets a turn of its own",
    "mistral-nemo": "the model's id comes too late to be streamed",
    "nemotron-v2": "it drops thoughts",
}


@pytest.mark.parametrize(
    "family", [each if each == "mistral-small" else pytest.param(each, marks=pytest.mark.wide) for each in FAMILIES]
)
def test_replies_go_there_and_back(family):
    report = check_template(template_of(family))
    assert report.faults == []
    assert any(trip.is_from_template for trip in report.trips)
    is_all_reused = all(trip.reused == trip.generated for trip in report.trips if trip.case != "an answer")
    assert is_all_reused == (family not in LOSES_SOME)


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ('"\\n" + turn.content + "<|im_end|>', '"\\n" + turn.content[:4] + "<|im_end|>', "the prompt lacks W_ASK"),
        pytest.param(
            """'<tool_call>\\n{"name": "'""", """'<tool_call>\\n{"tool": "'""", "refuses", marks=pytest.mark.wide
        ),
    ],
)
def test_a_fault_fails_the_check(tmp_path, capsys, right, wrong, fault):
    assert right in template_of("qwen3")
    (tmp_path / "broken.jinja").write_text(template_of("qwen3").replace(right, wrong))
    assert main([str(tmp_path)]) == 1
    assert fault in capsys.readouterr().out


@pytest.mark.wide
def test_a_reply_that_comes_back_in_another_spelling_is_a_fault(monkeypatch):
    monkeypatch.setattr("transom.services.router.text.templates.calls.writer.as_text", lambda text: f" {text}")
    assert "comes back as" in check_template(template_of("qwen3")).faults[0]


def test_a_folder_without_templates_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path)])
