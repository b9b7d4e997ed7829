"""Both sides prove the shared secret, before either parses a message.

    listener -> reader   greeting, nonce
    reader -> listener   greeting, nonce, the reader's proof
    listener -> reader   the listener's proof

Every step has a fixed size. A client without the secret gets the greeting and a random number,
and nothing that depends on the secret.
"""

import hmac
import os

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.rpc.blocking import Channel

SECRET_VARIABLE = "KVPLUG_PEER_SECRET"
MIN_SECRET_BYTES = 16
GREETING = b"kvplug peer 002\n"
"""Holds the protocol's version."""
NONCE_BYTES = PROOF_BYTES = 32


def peer_secret() -> bytes:
    # A secret that was saved to a file often brings its line end along.
    secret = os.fsencode(os.environ.get(SECRET_VARIABLE, "")).strip()
    if len(secret) < MIN_SECRET_BYTES:
        raise ConfigError(
            f"peers need the same secret of at least {MIN_SECRET_BYTES} characters in "
            f"{SECRET_VARIABLE}; `openssl rand -hex 32` makes one"
        )
    return secret


def admit(channel: Channel, secret: bytes, deadline: float) -> None:
    """The listener's side."""
    ours = os.urandom(NONCE_BYTES)
    channel.write(GREETING + ours, deadline)
    nonces = ours + _read_nonce(channel, deadline)
    _verify(channel, _proof(secret, b"reader", nonces), deadline)
    channel.write(_proof(secret, b"listener", nonces), deadline)


def enter(channel: Channel, secret: bytes, deadline: float) -> None:
    """The reader's side."""
    theirs, ours = _read_nonce(channel, deadline), os.urandom(NONCE_BYTES)
    channel.write(GREETING + ours + _proof(secret, b"reader", theirs + ours), deadline)
    try:
        _verify(channel, _proof(secret, b"listener", theirs + ours), deadline)
    except ConnectionError:
        raise ConnectionError(f"it has another {SECRET_VARIABLE}") from None


def _read_nonce(channel: Channel, deadline: float) -> bytes:
    if channel.read(len(GREETING), deadline) != GREETING:
        raise ConnectionError("it is not a kvplug peer of this protocol version")
    return channel.read(NONCE_BYTES, deadline)


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, GREETING + role + nonces, "sha256")


def _verify(channel: Channel, expected: bytes, deadline: float) -> None:
    if not hmac.compare_digest(channel.read(PROOF_BYTES, deadline), expected):
        raise ConnectionError(f"it has another {SECRET_VARIABLE}")
