"""The interface of a plug-in for `--kv-store`. docs/store.md has an example."""

from transom.services.kvstore.connector import ENTRY_POINT_GROUP, Item, KvConnector

__all__ = ["ENTRY_POINT_GROUP", "Item", "KvConnector"]
