"""What a simulated worker is made of."""

from collections.abc import Callable
from dataclasses import dataclass

from simulation.drafts import Drafter
from simulation.models import Vision
from simulation.precision import Precision
from simulation.store import Store
from transom.kvcache import Layout


@dataclass
class Shape:
    layout: Layout
    pages: int
    longest: int
    tokens_per_step: int
    step_seconds: Callable[[int], float]
    cache_options: dict
    is_tracked: bool = True
    sequences: int = 16
    transfers: int = 4
    vision: Vision | None = None
    tiles_per_step: int = 2
    drafter: Drafter | None = None
    adapters: tuple[bytes, ...] = ()
    """The digests of those that every worker has."""
    adapter_slots: int = 1
    longest_reply: int = 12
    message_bytes: int | None = None
    """The largest message of pages, which must be the same for all workers. By default it has a few pages."""
    store: Store | None = None
    can_change_role: bool = False
    is_earlier_release: bool = False
    """It knows nothing of migration, of reads between peers or of retention."""
    choose_precision: Callable[[], Precision] = Precision
    """Called each time that a worker starts."""
    reshape: Callable[["Shape", str], "Shape"] = lambda shape, role: shape
    """Likewise. It can give a worker a layout and a pool of its own."""
