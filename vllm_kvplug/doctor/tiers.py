"""A round trip through each tier.

Each runs in a child process that is started the way a pool is. It therefore has the pool's
libraries and environment, and a tier that hangs or crashes becomes a failed check.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import closing
from urllib.parse import urlsplit

import msgspec

from vllm_kvplug.client.launch import last_error, run_as_pool
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.config.urls import TierSpec
from vllm_kvplug.doctor.finding import Finding, failed, ok
from vllm_kvplug.errors import ConfigError, KVPlugError, TierError
from vllm_kvplug.prefix.keys import KEY_BYTES, Key
from vllm_kvplug.rpc.endpoint import START_TIMEOUT_S
from vllm_kvplug.shm.memory import PAGE_BYTES, PoolMemory, create_memory
from vllm_kvplug.storage.backends import open_tier
from vllm_kvplug.storage.peer.handshake import SECRET_VARIABLE, peer_secret
from vllm_kvplug.storage.record import Verdict, check, seal
from vllm_kvplug.storage.tier import Record, RecordId, Tier

_CALL_TIMEOUT_S = 10.0
_PEER_FIX = f"Check that the peer runs with `listen` on this port and the same {SECRET_VARIABLE}."
_FIXES = {
    "lmcache+fs": "Check that the folder is this user's, is writable and has room.",
    "lmcache+redis": "Check that Redis runs at this address, has room, and REDIS_PASSWORD.",
    "lmcache+rediss": "Check that Redis serves TLS at this address, has room, and REDIS_PASSWORD.",
    "lmcache+s3": "Check the endpoint, the bucket, and the AWS credentials and their rights.",
    "mooncake": "Check that the Mooncake master runs at this address, and a member lends memory.",
    "rdma": _PEER_FIX,
    "tcp": _PEER_FIX,
}


def check_pool_command(settings: Settings) -> Iterator[Finding]:
    if settings.pool_command is None:
        return
    try:
        ended = run_as_pool(settings, ["serve", "--help"], None, START_TIMEOUT_S)
        fault = (last_error(ended.stderr) or "it failed") if ended.returncode else None
    except (ConfigError, subprocess.TimeoutExpired) as error:
        fault = str(error).removeprefix("pool_command: ")
    if fault:
        yield failed("pool_command", fault, "Name the `kvplug` of the pool's own environment.")
    else:
        yield ok("pool_command", settings.pool_command)


def check_listen(settings: Settings) -> Iterator[Finding]:
    if settings.listen is None:
        return
    try:
        peer_secret()
    except ConfigError as error:
        yield failed("listen", str(error), f"Set {SECRET_VARIABLE} for every pool.")
    else:
        yield ok("listen", f"{settings.listen}, with a secret")


def check_tiers(settings: Settings) -> Iterator[Finding]:
    for number, spec in enumerate(settings.storage, 1):
        try:
            ended = run_as_pool(
                settings, ["doctor", "--round-trip"], {"storage": [spec]}, START_TIMEOUT_S
            )
            # The finding follows a NUL, since a tier's library may print too.
            finding = msgspec.json.decode(ended.stdout.rpartition("\0")[2], type=Finding)
        except subprocess.TimeoutExpired:
            finding = failed("", f"no answer within {START_TIMEOUT_S} s", _fix_for(spec))
        except ConfigError as error:
            finding = failed("", str(error), "Fix pool_command first.")
        except msgspec.DecodeError:
            cause = last_error(ended.stderr).rpartition("\n")[2] or f"status {ended.returncode}"
            finding = failed("", f"the check crashed: {cause}", "Reinstall the tier's libraries.")
        yield msgspec.structs.replace(finding, check=f"tier {number}")


def report_round_trip(spec: TierSpec) -> None:
    """Runs in the child of `check_tiers`: prints the finding and exits, ending tier threads."""
    memory = create_memory(2 * PAGE_BYTES)
    try:
        with closing(open_tier(spec, memory)) as tier:
            finding = _round_trip(tier, memory, _fix_for(spec))
    except KVPlugError as error:
        finding = failed("", str(error), "A pool will not start with this tier: fix or remove it.")
    print("\0" + msgspec.json.encode(finding).decode(), flush=True)
    os._exit(0)


def _round_trip(tier: Tier, memory: PoolMemory, fix: str) -> Finding:
    id = RecordId(Key(os.urandom(KEY_BYTES)), "doctor")
    written, read = (Record(id, ((offset, PAGE_BYTES),)) for offset in (0, PAGE_BYTES))
    memory.view[:PAGE_BYTES] = os.urandom(PAGE_BYTES)
    seal(memory.view, written)
    try:
        tier.exists([id], _CALL_TIMEOUT_S)
        if not tier.writable:
            return ok("", f"{tier.name} answers a lookup; it cannot be written to")
        if not all(tier.put([written], _CALL_TIMEOUT_S)):
            raise TierError(f"it refused a write: {tier.refusal}")
        returned = all(tier.exists([id], _CALL_TIMEOUT_S) + tier.get([read], _CALL_TIMEOUT_S))
        tier.discard([id], _CALL_TIMEOUT_S)
        if not returned or check(memory.view, read) is not Verdict.VALID:
            raise TierError("a record that it stored did not come back intact")
    except TierError as error:
        return failed("", f"{tier.name}: {str(error).removeprefix(f'{tier.name}: ')}", fix)
    return ok("", f"{tier.name} stored a record and returned it intact")


def _fix_for(spec: TierSpec) -> str:
    scheme = urlsplit(spec).scheme if isinstance(spec, str) else ""
    return _FIXES.get(scheme, "Check the adapter's address and credentials.")
