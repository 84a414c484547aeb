"""/tokenize and /detokenize."""

from support.checkpoints import POSITIONS, byte_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


def test_tokenize_and_detokenize(service):
    ids = byte_tokenizer().encode("héllo")
    assert service.post("/tokenize", prompt="héllo").json() == {
        "count": 7,
        "max_model_len": POSITIONS,
        "tokens": ids,
        "token_strs": None,
    }
    assert service.post("/tokenize", prompt="héllo", add_special_tokens=False).json()["tokens"] == ids[1:]
    assert service.post("/detokenize", tokens=ids).json() == {"prompt": "<s>héllo"}
    rendered = byte_tokenizer().encode("user: Hello\nassistant:")
    assert service.post("/tokenize", messages=HELLO).json()["tokens"] == rendered
    assert service.post("/tokenize").status_code == service.post("/detokenize", tokens=[-1]).status_code == 400
