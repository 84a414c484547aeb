"""The types that KV takes on its way to a generation worker. All of them decide its values, so they are in its keys.

    context worker's pool        link        generation worker's pool
            auto ─── rounded ──▶ fp8 ── widened ──▶ auto                  --transfer-dtype fp8
            auto ─── rounded ──▶ int8 ── as is ───▶ int8
            fp8  ──── as is ───▶ fp8 ── rounded ──▶ int8

Rounding also changes all KV that is computed from the rounded KV: that of deeper layers, and of later tokens. So a path
is not a property of single blocks. It is in the root of a sequence's keys, and holds for all that the sequence writes.
"""

from typing import Annotated, Final, NamedTuple, Self

from pydantic import Field

from transom.proto.identity import model_scope

EXACT: Final = "auto"
"""The type in which the model computes."""
KV_DTYPES = (EXACT, "fp8", "int8")
KvDtype = Annotated[str, Field(pattern=f"^({'|'.join(KV_DTYPES)})$")]


def is_exact(dtype: str) -> bool:
    return dtype == EXACT


def link_dtype(*candidates: str) -> str:
    """The first 8-bit type among the candidates. One that only a later release knows is passed over."""
    return next((dtype for dtype in candidates if dtype in KV_DTYPES and not is_exact(dtype)), EXACT)


class KvPath(NamedTuple):
    """The types of the pool that KV is computed in, of the link, and of the pool that it is then kept in."""

    sender: str
    link: str
    receiver: str
    lacks_draft: bool = False
    """The receiver has a drafter, whose KV the sender does not give it. Its blocks then hold zeros."""

    @property
    def dtypes(self) -> tuple[str, str, str]:
        return self.sender, self.link, self.receiver

    @classmethod
    def local(cls, dtype: str) -> Self:
        """The path of KV that stays in its pool. KV that is copied unchanged to a pool of the same type has it too."""
        return cls(dtype, dtype, dtype)

    def scope(self, model: dict[str, str]) -> bytes:
        """The digest at which the keys of a model's KV in these types begin. `WorkerInfo.scope` adds a drafter."""
        if all(map(is_exact, self.dtypes)):
            return model_scope(model)
        return model_scope(model | {"kv_path": " ".join(self.dtypes)})
