from functools import cache

import pytest

from support.checkpoints import byte_tokenizer
from support.templates import FAMILIES, template_of
from transom.services.router.text.templates import Chat, ChatTemplates
from transom.services.router.text.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def bytewise(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytewise")
    byte_tokenizer().save_pretrained(folder)
    return Tokenizer(folder)


@pytest.fixture(scope="session")
def render(bytewise):
    """Renders messages with a family's template, or with the text of another."""
    templates_of = cache(lambda name: ChatTemplates(bytewise, template_of(name) if name in FAMILIES else name))
    return lambda template, *messages, **fields: templates_of(template).render(Chat(list(messages), **fields))
