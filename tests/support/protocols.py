"""Checks the `Protocol`s that describe an engine's objects against the objects themselves."""

from typing import Protocol


def missing_members(module, objects):
    """What `module`'s protocols name and `objects` lack. `objects` has one for each, by name."""
    protocols = [p for p in vars(module).values() if Protocol in getattr(p, "__bases__", ())]
    assert {protocol.__name__ for protocol in protocols} == objects.keys()
    return [
        f"{protocol.__name__}.{member}"
        for protocol in protocols
        for member in protocol.__annotations__
        if not hasattr(objects[protocol.__name__], member)
    ]
