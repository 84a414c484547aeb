"""What `--speculative-config` holds. The names are vLLM's."""

from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

MOST_DRAFTS = 16
LONGEST_NGRAM = 16
_DEFAULT_NGRAM_LENGTHS = (2, 4)

Method = Literal["ngram", "draft_model", "eagle3", "mtp"]
# vLLM still takes a name for each family's multi-token prediction.
_MTP_SUFFIX = "_mtp"


class SpeculativeConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    method: Method
    num_speculative_tokens: int = Field(4, ge=1, le=MOST_DRAFTS)
    """The most drafts that a step verifies for one request."""
    num_speculative_tokens_per_batch_size: tuple[
        tuple[PositiveInt, PositiveInt, Annotated[int, Field(ge=0, le=MOST_DRAFTS)]], ...
    ] = ()
    """Lower limits, each as the smallest batch, the largest batch, and the most drafts for those."""
    model: str | None = None
    """The drafter's checkpoint: a folder, or a name on the Hub."""
    revision: str | None = None
    prompt_lookup_min: int | None = Field(None, ge=1, le=LONGEST_NGRAM)
    prompt_lookup_max: int | None = Field(None, ge=1, le=LONGEST_NGRAM)

    @property
    def has_model(self) -> bool:
        """Whether the drafter has weights, and KV of its own."""
        return self.method != "ngram"

    @property
    def looks_ahead(self) -> bool:
        """Whether a row of the drafter's KV depends on the following token."""
        return self.method in ("eagle3", "mtp")

    @property
    def ngram_lengths(self) -> tuple[int, int]:
        """The shortest and the longest match of prompt lookup. A default gives way to the other, if that is set."""
        shortest, longest = _DEFAULT_NGRAM_LENGTHS
        longest = self.prompt_lookup_max or max(longest, self.prompt_lookup_min or 0)
        return self.prompt_lookup_min or min(shortest, longest), longest

    def most_drafts_for(self, batch_size: int) -> int:
        ranges = self.num_speculative_tokens_per_batch_size
        limits = [drafts for smallest, largest, drafts in ranges if smallest <= batch_size <= largest]
        return min([self.num_speculative_tokens, *limits])

    @model_validator(mode="before")
    @classmethod
    def _read_as_vllm_does(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError('must be a JSON object, such as {"method": "ngram", "num_speculative_tokens": 8}')
        for name in given.keys() - cls.model_fields.keys():
            similar = get_close_matches(name, cls.model_fields, n=1, cutoff=0.8)
            hint = f"did you mean {similar[0]}?" if similar else f"its fields are {', '.join(cls.model_fields)}"
            raise ValueError(f"{name!r} is not supported; {hint}")
        method = given.get("method")
        if method is None and given.get("model"):
            return given | {"method": "draft_model"}
        if isinstance(method, str) and method.endswith(_MTP_SUFFIX):
            return given | {"method": "mtp"}
        return given

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        needs_checkpoint = self.method in ("draft_model", "eagle3")
        if needs_checkpoint and not self.model:
            raise ValueError(f"the method {self.method} needs a model")
        if not needs_checkpoint and (self.model or self.revision):
            raise ValueError(f"the method {self.method} has no checkpoint of its own, so leave out model and revision")
        if self.has_model and (self.prompt_lookup_min or self.prompt_lookup_max):
            raise ValueError(f"prompt_lookup_min and prompt_lookup_max are for the method ngram, not {self.method}")
        shortest, longest = self.ngram_lengths
        if shortest > longest:
            raise ValueError(f"prompt_lookup_min is {shortest}, which is above prompt_lookup_max, {longest}")
        for smallest, largest, _ in self.num_speculative_tokens_per_batch_size:
            if smallest > largest:
                raise ValueError(f"num_speculative_tokens_per_batch_size has a range from {smallest} down to {largest}")
        return self
