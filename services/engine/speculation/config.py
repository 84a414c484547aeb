"""What `--speculative-config` holds. The names are vLLM's."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

MOST_DRAFTS = 16
LONGEST_NGRAM = 16

Method = Literal["ngram", "draft_model", "eagle3", "mtp"]


class SpeculativeConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    method: Method
    num_speculative_tokens: int = Field(ge=1, le=MOST_DRAFTS)
    """The most drafts that a step verifies for one request."""
    model: str | None = None
    """The drafter's checkpoint: a folder, or a name on the Hub."""
    revision: str | None = None
    prompt_lookup_min: int = Field(2, ge=1, le=LONGEST_NGRAM)
    prompt_lookup_max: int = Field(4, ge=1, le=LONGEST_NGRAM)

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.method in ("draft_model", "eagle3") and not self.model:
            raise ValueError(f"the method {self.method} needs a model")
        return self
