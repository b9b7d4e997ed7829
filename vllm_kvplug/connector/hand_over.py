"""A hand-over: the KV that a prefill engine leaves for a decode engine, and how routers ask for it.

A router sends prefill the whole prompt with `do_remote_decode` in its `kv_transfer_params`. What
prefill returns in that field goes to decode unchanged. Clients can set it too, so it names no host,
and decode derives every key that it waits for from its own prompt.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Self

import msgspec

from vllm_kvplug.connector.siblings import ChainOf, Siblings
from vllm_kvplug.prefix import across
from vllm_kvplug.prefix.entries import Point, PointKind
from vllm_kvplug.prefix.keys import KEY_BYTES, Chain, Key
from vllm_kvplug.prefix.lookup import Lookup
from vllm_kvplug.prefix.queries import OWN, Fetch, Fetched
from vllm_kvplug.prefix.shards import Schema
from vllm_kvplug.rpc.protocol import HAND_OVER_LEASE_S

_FIELD = "kvplug_hand_over"


class Receipt(msgspec.Struct, frozen=True):
    """What prefill returns to say where it left a prompt."""

    position: int
    key: Annotated[str, msgspec.Meta(pattern=rf"^[0-9a-f]{{{2 * KEY_BYTES}}}\Z")]

    @classmethod
    def read(cls, kv_transfer_params: object) -> Self | None:
        """None if it is absent or malformed."""
        try:
            return msgspec.convert(_get(kv_transfer_params, _FIELD), cls)
        except msgspec.ValidationError:
            return None

    @property
    def lease_key(self) -> Key:
        return Key(bytes.fromhex(self.key))

    def as_params(self) -> dict[str, object]:
        """With `do_remote_prefill`, vLLM's API server also reports a request that it rejects."""
        ours = msgspec.to_builtins(self)
        return {"do_remote_prefill": True, "do_remote_decode": False, _FIELD: ours}


@dataclass(frozen=True, slots=True)
class HandOver:
    """The entries that let a prompt continue at `position`."""

    position: int
    chain: list[Key]
    point: Point | None
    """None where whole chunks reach `position`."""

    @classmethod
    def at(cls, schema: Schema, chain: Chain, position: int) -> Self:
        has_point = schema.geometry.has_point_at(position)
        point = schema.point(chain, position, PointKind.REQUESTED) if has_point else None
        return cls(position, chain.keys(position), point)

    @property
    def lease_key(self) -> Key:
        """The deepest entry. Holding it holds the others."""
        return self.point.key if self.point else self.chain[-1]

    @property
    def receipt(self) -> Receipt:
        return Receipt(self.position, self.lease_key.hex())

    @property
    def fetch(self) -> Fetch:
        # Decode hosts should not prefill, so the load need not beat recomputing.
        return Fetch(self.chain, self.point, recompute_s=HAND_OVER_LEASE_S, is_expected=True)

    def is_complete(self, host: Fetched) -> bool:
        return host.point_resident if self.point else host.resident_chunks == len(self.chain) - 1


@dataclass(eq=False, slots=True)
class Incoming:
    """What a decode engine waits for, under its own keys or under a sibling's."""

    position: int
    receipt: Receipt | None
    """None from a router that calls both engines at once."""
    own: HandOver | None
    """None if the receipt names other keys than ours."""
    is_readable: bool = False
    """Whether there were keys to wait for."""
    arrived_key: Key | None = None

    def before(self, lookup: Lookup, siblings: Siblings | None, chain_of: ChainOf) -> Lookup:
        """Wait for the entries, and then run `lookup`, which finds them or else the next best."""
        awaited, tier = {OWN: self.own} if self.own else {}, None
        if siblings and not (self.own and self.receipt):
            yield from siblings.catch_up()
            if not (awaited := awaited | self._of_siblings(siblings, chain_of)):
                yield from siblings.refresh(must_sync=True)  # Prefill may have only just started.
                awaited = self._of_siblings(siblings, chain_of)
        self.is_readable = bool(awaited)
        fetches = {name: hand_over.fetch for name, hand_over in awaited.items()}
        for name, hosts in ((yield from across.ask(fetches)) if fetches else {}).items():
            tier = next((host.tier for host in hosts if host.tier), tier)
            if all(map(awaited[name].is_complete, hosts)):
                self.position, self.arrived_key = awaited[name].position, awaited[name].lease_key
        hit = yield from lookup
        return replace(hit, tier=tier or hit.tier)

    def _of_siblings(self, siblings: Siblings, chain_of: ChainOf) -> dict[Key, HandOver]:
        found = {}
        for sibling, chain in siblings.chains(chain_of):
            # A prefill whose drafter looks further ahead than ours stops earlier.
            position = min(self.position, chain.last_position)
            leaves_hand_overs = not sibling.tiling.keying.page_tokens
            if leaves_hand_overs and position and sibling.can_resume_at(position):
                hand_over = HandOver.at(sibling.schema, chain, position)
                if self.receipt in (None, hand_over.receipt):
                    found[sibling.advert.namespace] = hand_over
        return found


def is_for_remote_decode(kv_transfer_params: object) -> bool:
    return _get(kv_transfer_params, "do_remote_decode") is True


def has_remote_prefill(kv_transfer_params: object) -> bool:
    return _get(kv_transfer_params, "do_remote_prefill") is True


def _get(kv_transfer_params: object, name: str) -> object:
    return kv_transfer_params.get(name) if isinstance(kv_transfer_params, Mapping) else None
