"""Finds the connector for a URL's scheme, and makes a client of it."""

from importlib.metadata import EntryPoint, entry_points

from transom import TransomError
from transom.services.kvstore.aside import run_aside
from transom.services.kvstore.client import StoreClient
from transom.services.kvstore.connector import ENTRY_POINT_GROUP, KvConnector
from transom.services.kvstore.entries import describe_error
from transom.services.kvstore.settings import StoreSettings
from transom.services.kvstore.url import VALKEY_SCHEMES

MOST_LOADING_SECONDS = 120.0


def open_store(settings: StoreSettings) -> StoreClient:
    """A store that is down is not an error. A connector that cannot be made is."""
    return StoreClient(make_connector(settings), settings)


def find_connector(scheme: str) -> EntryPoint:
    """This imports nothing."""
    if scheme in VALKEY_SCHEMES:
        # Not from the package's metadata, which an editable install does not renew.
        return EntryPoint(scheme, "transom.services.kvstore.valkey:ValkeyConnector", ENTRY_POINT_GROUP)
    installed = entry_points(group=ENTRY_POINT_GROUP)
    matches = {each.value: each for each in installed if each.name.lower() == scheme}
    if not matches:
        schemes = ", ".join(sorted({*VALKEY_SCHEMES, *installed.names}))
        raise TransomError(
            f"--kv-store: there is no connector for {scheme}://, only for {schemes}; "
            f"install a package that has one among its {ENTRY_POINT_GROUP} entry points"
        )
    if len(matches) > 1:
        raise TransomError(f"--kv-store: {' and '.join(sorted(matches))} each claim {scheme}://; keep one of them")
    return next(iter(matches.values()))


def make_connector(settings: StoreSettings) -> KvConnector:
    entry_point = find_connector(settings.url.scheme)
    try:
        connector = run_aside(lambda: _load(entry_point, settings)).result(MOST_LOADING_SECONDS)
    except TimeoutError:
        connector = f"has not started after {MOST_LOADING_SECONDS:g} s"
    if isinstance(connector, str):
        raise TransomError(f"--kv-store: the connector for {settings.url.scheme}://, {entry_point.value}, {connector}")
    return connector


def _load(entry_point: EntryPoint, settings: StoreSettings) -> KvConnector | str:
    """The connector, or what is wrong with it. A plug-in may raise anything, even SystemExit."""
    try:
        connector_class = entry_point.load()
    except BaseException as error:
        return f"cannot be imported: {describe_error(error, settings.url)}"
    if not (isinstance(connector_class, type) and issubclass(connector_class, KvConnector)):
        return "is not a subclass of transom.connector.KvConnector"
    try:
        return connector_class(settings.url.text, settings.timeout)
    except BaseException as error:
        return f"failed to start: {describe_error(error, settings.url)}"
