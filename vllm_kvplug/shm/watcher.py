"""Collects which of a scope's chunks came and went, for an engine's KV events."""

from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.rpc.protocol import Changes
from vllm_kvplug.shm.index import Entry, Tree
from vllm_kvplug.shm.limits import MAX_WATCHED_CHANGES
from vllm_kvplug.shm.store import Store


class Watcher:
    def __init__(self, store: Store, tree: Tree) -> None:
        self._store = store
        self._tree = tree
        self._changes: dict[Key, bool] = {}
        self._overflowed = False
        store.on_resident.append(self._came)
        store.on_evicted.append(self._went)

    def take(self) -> Changes:
        changes, self._changes = self._changes, {}
        overflowed, self._overflowed = self._overflowed, False
        resident = [key for key, came in changes.items() if came]
        return Changes(resident, [key for key, came in changes.items() if not came], overflowed)

    def close(self) -> None:
        self._store.on_resident.remove(self._came)
        self._store.on_evicted.remove(self._went)

    def _came(self, entry: Entry) -> None:
        self._note(entry, True)

    def _went(self, entry: Entry) -> None:
        self._note(entry, False)

    def _note(self, entry: Entry, came: bool) -> None:
        if entry.tree is self._tree and not entry.point:
            self._changes.pop(entry.key, None)
            if len(self._changes) < MAX_WATCHED_CHANGES:
                self._changes[entry.key] = came
            else:
                self._overflowed = True
