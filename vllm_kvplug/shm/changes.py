"""Records which of a scope's chunks were stored and evicted, for an engine's KV events."""

from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.shm.index import Entry, Tree
from vllm_kvplug.shm.pool import Pool

MAX_WATCHED_CHANGES = 1 << 16


class ChangeLog:
    def __init__(self, pool: Pool, tree: Tree) -> None:
        self._pool = pool
        self._tree = tree
        self._changes: dict[Key, bool] = {}
        self._overflowed = False
        pool.on_resident.append(self._came)
        pool.on_evicted.append(self._went)

    def take(self) -> tuple[list[Key], list[Key], bool]:
        """The chunks that became resident, those evicted, and whether changes were lost."""
        changes, self._changes = self._changes, {}
        overflowed, self._overflowed = self._overflowed, False
        resident = [key for key, came in changes.items() if came]
        return resident, [key for key, came in changes.items() if not came], overflowed

    def close(self) -> None:
        self._pool.on_resident.remove(self._came)
        self._pool.on_evicted.remove(self._went)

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
