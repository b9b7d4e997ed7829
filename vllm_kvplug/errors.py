"""Errors. A wrong configuration stops start-up; a fault at run time becomes a miss."""

import difflib
from collections.abc import Iterable


class KVPlugError(Exception):
    """The base of all kvplug errors. The message is written for the user."""


class ConfigError(KVPlugError):
    """A setting, model or environment that cannot work."""


class GeometryError(ConfigError):
    """A cache geometry, token range or block table that cannot be projected."""


class PoolError(KVPlugError):
    """The pool is absent, too slow, or refused a request."""


class TierError(KVPlugError):
    """A storage tier is absent, too slow, or failing."""


def did_you_mean(word: str, known: Iterable[str]) -> str | None:
    """A hint for an error message, if a name in `known` is close to the misspelled `word`."""
    nearest = difflib.get_close_matches(word.lower()[:64], known, n=1)
    return f"did you mean {nearest[0]}?" if nearest else None
