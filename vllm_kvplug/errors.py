"""Errors. A wrong configuration stops start-up; a fault at run time becomes a miss."""


class KVPlugError(Exception):
    """The root of all our errors. The message is written for the user."""


class ConfigError(KVPlugError):
    """A setting, model or environment that cannot work."""


class GeometryError(ConfigError):
    """A cache geometry, token range or block table that cannot be projected."""


class PoolError(KVPlugError):
    """The pool is absent, too slow, or refused a request."""


class TierError(KVPlugError):
    """A storage tier is absent, too slow, or failing."""
