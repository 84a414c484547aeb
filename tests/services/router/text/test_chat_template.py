"""Templates that are missing or broken."""

import pytest

from transom import TransomError
from transom.services.router.errors import ApiError
from transom.services.router.text.templates import ChatTemplates, read_template


def test_a_model_without_a_template_says_so(tokenizer):
    with pytest.raises(ApiError, match="no chat template"):
        ChatTemplates(tokenizer).source(has_tools=False)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"\n{% if messages %}", "line 2"), (b"", "not a Jinja template"), (b"\xff", "UTF-8")]
)
def test_a_bad_template_file_is_named(tmp_path, content, cause):
    (file := tmp_path / "chat.jinja").write_bytes(content)
    with pytest.raises(TransomError, match=cause):
        read_template(file)
