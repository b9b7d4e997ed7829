"""A scheduler's siblings: the deployments in its model's directory whose entries it can read."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence

from vllm_kvplug.prefix import across
from vllm_kvplug.prefix.entries import Advert
from vllm_kvplug.prefix.keys import Chain, Key
from vllm_kvplug.prefix.lookup import Lookup, Search, SharedChunk, Steps, TierCosts
from vllm_kvplug.prefix.queries import Announce, Announced
from vllm_kvplug.prefix.siblings import MAX_GRID_TOKENS, Sibling, grid_for, read_advert
from vllm_kvplug.rpc.protocol import check_scope

logger = logging.getLogger(__name__)

MAX_SIBLINGS = 7
"""Each adds to the cost of a lookup, so only those that were announced last are searched."""
_ANNOUNCE_EVERY_S = 3600.0

ChainOf = Callable[[Sibling], Chain | None]
"""A request's chain under a sibling's keys. None if that one cannot have computed the same KV."""


class Siblings:
    """Lookups keep it up to date, since each `Matched` says whether the directory has changed."""

    def __init__(self, model: Key, advert: Advert) -> None:
        self.announcement = Announce(model, advert)
        self.grid_tokens = 1
        """All the deployments that can read our entries can resume at its multiples."""
        self._tiling, _ = read_advert(advert)
        self._readable: list[Sibling] = []
        self._judged: dict[Key, tuple[Sibling | None, int]] = {}
        self._versions: list[int] = []
        self._announced_at = -math.inf

    def chains(self, chain_of: ChainOf) -> Iterator[tuple[Sibling, Chain]]:
        return ((each, chain) for each in self._readable if (chain := chain_of(each)))

    def catch_up(self) -> Steps[None]:
        """Refresh at first, and then often enough that our advert does not expire."""
        if time.monotonic() - self._announced_at > _ANNOUNCE_EVERY_S:
            yield from self.refresh(may_displace=True)
            self._announced_at = time.monotonic()

    def refresh(self, may_displace: bool = False, must_sync: bool = False) -> Steps[None]:
        """Announce this deployment again, which a new pool needs, and learn of the others."""
        model, ours = self.announcement.model, self.announcement.advert
        hosts: Sequence[Announced] = yield Announce(model, ours, may_displace, must_sync)
        self._versions = sorted(host.directory_version for host in hosts)
        everywhere = set.intersection(*({a.namespace for a in host.adverts} for host in hosts))
        self._judged = {
            each.namespace: self._judged.get(each.namespace) or self._judge(each)
            for each in hosts[0].adverts
            if each.namespace in everywhere - {ours.namespace}
        }
        self._readable = [each for each, _ in self._judged.values() if each][:MAX_SIBLINGS]
        grid_tokens = math.lcm(*(grid for _, grid in self._judged.values()))
        self.grid_tokens = grid_tokens if grid_tokens <= MAX_GRID_TOKENS else self.grid_tokens

    def look_up(
        self,
        own: Search,
        chain_of: ChainOf,
        wanted: range,
        costs: TierCosts | None,
        shared: SharedChunk | None,
    ) -> Lookup:
        """`prefix.lookup.look_up` for a position in `wanted`, under each sibling's keys too."""
        yield from self.catch_up()
        known, others = self._readable, self._searches(chain_of, wanted)
        yield from across.in_memory([own, *others])
        if sorted(match.directory_version for match in own.matches) != self._versions:
            yield from self.refresh()
        if self._readable != known:
            yield from across.in_memory(others := self._searches(chain_of, wanted))
        if costs:
            yield from across.in_tiers([own, *others], costs)
        hit = yield from own.into_shared_chunk(shared)
        return across.deepest(hit, others, wanted.start - 1) if others else hit

    def _searches(self, chain_of: ChainOf, wanted: range) -> list[across.SiblingSearch]:
        return [
            across.SiblingSearch(sibling, chain, wanted.start - 1, wanted.stop - 1)
            for sibling, chain in (self.chains(chain_of) if wanted else ())
        ]

    def _judge(self, advert: Advert) -> tuple[Sibling | None, int]:
        """The deployment as a sibling if we can read it, and the grid on which it can read us."""
        name, grid_tokens = f"deployment {advert.namespace.hex()[:8]}", 1
        try:
            check_scope(advert.scope)
            theirs, _ = read_advert(advert)
            name += f" ({theirs.provenance.engine} {theirs.provenance.version})"
            grid_tokens = grid_for(theirs, self._tiling)
            sibling = Sibling.of(advert, self._tiling)
        except Exception as reason:  # Whatever another deployment says, this one keeps serving.
            logger.info("kvplug does not read the cache of %s: %s", name, reason)
            return None, grid_tokens
        logger.info("kvplug also reads the cache of %s", name)
        return sibling, grid_tokens
