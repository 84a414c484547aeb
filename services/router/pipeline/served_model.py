"""The model as the router knows it, and the checks that a request fits it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from transom.services.router.errors import ApiError, ContextLengthError
from transom.services.router.images.processor import ImageProcessor, NoImages
from transom.services.router.images.tiling import Downloads
from transom.services.router.pipeline.generation_config import GenerationConfig
from transom.services.router.text.templates import ChatTemplates
from transom.services.router.text.tokenizer import Tokenizer

# A text can have as many tokens as bytes. Up to this many cost little, even if they are far too many.
_BYTES_TOKENIZED_UNCOUNTED = 512 << 10
_PIECE_CHARACTERS = 32 << 10
_MOST_TOKENS_ADDED_BY_A_CUT = 64


@dataclass(frozen=True)
class ServedModel:
    """All that preprocessing needs of the model. A check's `field` is the part of the body that its error blames."""

    name: str
    tokenizer: Tokenizer
    chat_templates: ChatTemplates
    vocab_size: int
    max_model_len: int
    stop_tokens: tuple[int, ...]
    generation_config: GenerationConfig = GenerationConfig()  # noqa: RUF009 (it is frozen)
    images: ImageProcessor | NoImages = NoImages()  # noqa: RUF009
    downloads: Downloads | None = None
    """The images that have been fetched for the body at hand. None where no image may be decoded."""
    adapters: Collection[str] = ()
    """The names of the LoRA adapters, as of the request at hand."""

    def check_name(self, name: str | None) -> str | None:
        """Refuse a request for another model, and return the adapter that it names, if it names one."""
        if not name or name == self.name:
            return None
        if name in self.adapters:
            return name
        others = ", with the adapters that /v1/models lists" if self.adapters else ""
        message = f"the model {name[:200]!r} is not served here; {self.name!r} is{others}"
        raise ApiError(404, message, "model", "model_not_found")

    def encode_prompt(self, text: str, add_special_tokens: bool, field: str) -> list[int]:
        """Tokenize a prompt, unless it is far too long. `check_prompt` has the last word."""
        if self.is_surely_longer(text, self.max_model_len):
            message = (
                f"the text has {len(text)} characters, and too many tokens: "
                f"the maximum context length is {self.max_model_len} tokens"
            )
            raise ApiError(400, message, field, "context_length_exceeded")
        return self.tokenizer.encode(text, add_special_tokens)

    def is_surely_longer(self, text: str, most_tokens: int) -> bool:
        """Count a long text's tokens piece by piece, which takes little memory and can stop early."""
        if len(text.encode()) <= max(most_tokens, _BYTES_TOKENIZED_UNCOUNTED):
            return False
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            count += len(self.tokenizer.encode(piece, add_special_tokens=False)) - _MOST_TOKENS_ADDED_BY_A_CUT
            if count > most_tokens:
                return True
        return False

    def text_bytes(self, tokens: Iterable[int]) -> int:
        """Tell how large the text of some tokens is, without making it."""
        return sum(map(len, map(self.tokenizer.token_bytes, tokens)))

    def check_tokens(self, tokens: Collection[int], field: str) -> None:
        """Refuse token ids that are outside the vocabulary."""
        lowest = min(tokens, default=0)
        highest = max(tokens, default=0)
        for token in (lowest, highest):
            if not 0 <= token < self.vocab_size:
                raise ApiError(400, f"{field}: token id {token} is outside the vocabulary of {self.vocab_size}", field)

    def check_prompt(self, tokens: Collection[int], max_tokens: int | None, field: str) -> None:
        """Refuse a prompt that the model cannot take, or that leaves no room for `max_tokens` (one, if None)."""
        if not tokens:
            raise ApiError(400, "the prompt is empty", field)
        reply_length = 1 if max_tokens is None else max_tokens
        if len(tokens) + reply_length > self.max_model_len:
            raise ContextLengthError(len(tokens), reply_length, self.max_model_len, field)
        self.check_tokens(tokens, field)
