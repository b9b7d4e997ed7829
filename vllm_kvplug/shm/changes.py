"""Records which of a scope's entries were stored and evicted, for an engine's KV events."""

from msgspec import Struct

from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.shm.index import Entry, Tree
from vllm_kvplug.shm.pool import Pool

MAX_WATCHED_CHANGES = 1 << 16


class Unreported(Struct):
    """What a log holds, for a restart to carry."""

    changes: dict[Key, tuple[bool, bool]]
    overflowed: bool


class ChangeLog:
    def __init__(self, pool: Pool, tree: Tree, starts_late: bool) -> None:
        self._pool = pool
        self._tree = tree
        self._changes: dict[Key, tuple[bool, bool]] = {}
        """Whether each entry is a resume point, and whether it last came or went."""
        self._overflowed = starts_late
        pool.on_resident.append(self._came)
        pool.on_evicted.append(self._went)

    def take(self) -> tuple[list[Key], list[Key], bool, list[Key], list[Key]]:
        """The chunks that became resident, and those evicted; whether changes were lost; and the
        same two lists for resume points."""
        changes, self._changes = self._changes, {}
        overflowed, self._overflowed = self._overflowed, False

        def keys(is_point: bool, came: bool) -> list[Key]:
            return [key for key, change in changes.items() if change == (is_point, came)]

        chunks = keys(is_point=False, came=True), keys(is_point=False, came=False)
        points = keys(is_point=True, came=True), keys(is_point=True, came=False)
        return *chunks, overflowed, *points

    def unreported(self) -> Unreported:
        return Unreported(self._changes, self._overflowed)

    def resume(self, unreported: Unreported) -> None:
        self._changes, self._overflowed = unreported.changes, unreported.overflowed

    def close(self) -> None:
        self._pool.on_resident.remove(self._came)
        self._pool.on_evicted.remove(self._went)

    def _came(self, entry: Entry) -> None:
        self._note(entry, True)

    def _went(self, entry: Entry) -> None:
        self._note(entry, False)

    def _note(self, entry: Entry, came: bool) -> None:
        if entry.tree is self._tree:
            self._changes.pop(entry.key, None)
            if len(self._changes) < MAX_WATCHED_CHANGES:
                self._changes[entry.key] = entry.point is not None, came
            else:
                self._overflowed = True
