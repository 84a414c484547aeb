"""The router's own options."""

from pydantic import Field

from transom.services.engine.options import Options


class RouterOptions(Options):
    max_local_prefill_length: int = Field(
        0, ge=0, description="Prompts up to this many tokens skip the context worker; 0 always asks one."
    )
    worker_timeout: float = Field(
        10.0, ge=3, description="Seconds of silence after which the router gives up on a worker."
    )
