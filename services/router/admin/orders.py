"""What an operator can tell a router to do with its workers. A URL may be a host name with several of them."""

from typing import NamedTuple, Protocol

from transom.proto.workers import RoleName
from transom.services.router.api.bodies import Json
from transom.services.router.errors import ApiError


class Add(NamedTuple):
    url: str
    role: RoleName | None
    """None leaves it to the worker."""


class Remove(NamedTuple):
    url: str


class ChangeRole(NamedTuple):
    url: str
    role: RoleName


class ResetCaches(NamedTuple):
    pass


Order = Add | Remove | ChangeRole | ResetCaches


class Admin(Protocol):
    """What the routes need of the `Administrator`, which may be in another of the router's processes."""

    async def carry_out(self, order: Order) -> Json | ApiError: ...
