"""Decides which loads get a tier's bandwidth, so that it goes to requests that can still use it.

The load with the least left to read goes first, so a small one passes a large one, unless that
would eat into an admitted load's margin. A load that would end after its request has given up is
turned away at once, and that request recomputes.
"""

import time
from collections.abc import Container, Iterable, Sequence

from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.storage.bandwidth import ReadMeter
from vllm_kvplug.storage.load import TierLoad

MIN_BATCHES_IN_FLIGHT, MAX_BATCHES_IN_FLIGHT = 2, 4
MAX_IN_FLIGHT_S = 0.25
"""Batches in flight cannot be overtaken, so past the minimum they add up to no more than this."""
MARGIN = 1.25
"""A load is admitted only if it would be in time even when it took this much longer."""


class ReadQueue:
    """One tier's."""

    def __init__(self) -> None:
        self.meter = ReadMeter()
        self.admitted: list[TierLoad] = []
        """The loads that have more to read and are expected to end in time, in order."""

    @property
    def has_room(self) -> bool:
        meter = self.meter
        is_brief = meter.seconds_for(meter.bytes_in_flight) < MAX_IN_FLIGHT_S
        return meter.batches < (MAX_BATCHES_IN_FLIGHT if is_brief else MIN_BATCHES_IN_FLIGHT)

    def admit(self, loads: Sequence[TierLoad]) -> list[TierLoad]:
        """Which of `loads` may read now, in order. The others' requests are told not to wait."""
        now = time.monotonic()
        by_size = sorted((load for load in loads if load.next_key), key=TierLoad.unread_bytes)
        earlier = dict.fromkeys(load for load in self.admitted if load.next_key)
        self.admitted = self._in_time(by_size, (), now)
        if not earlier.keys() <= set(self.admitted):
            self.admitted = self._in_time(earlier | dict.fromkeys(by_size), earlier, now)
        if not self.admitted:
            # After small reads the meter shows mostly latency, so a load gets a few batches to
            # show the tier's real speed.
            fresh = (load for load in by_size if load in earlier or not self.meter.batches)
            untried = (load for load in fresh if load.batches_done < MAX_BATCHES_IN_FLIGHT)
            self.admitted = [load for load in untried if load.due_at > now][:1]

        admitted = set(self.admitted)
        late = [load for load in by_size if load not in admitted]
        # A tier with nothing else to do goes on with one late load, for the next request.
        is_awaited = admitted or any(not load.next_key and load.due_at > now for load in loads)
        spare = [] if is_awaited else late[:1]
        for load in late:
            # With attention alone, a request can use the part that arrives before its deadline.
            if load.due_at > now and load.batches_started and not load.needs_point:
                continue
            load.due_at = 0.0
            load.settled.set()
            if load not in spare:
                load.cut_short()
        return self.admitted or spare

    def _in_time(
        self, order: Iterable[TierLoad], earlier: Container[TierLoad], now: float
    ) -> list[TierLoad]:
        meter, ahead_s = self.meter, self.meter.backlog_s
        in_time: list[TierLoad] = []
        first_to_read: dict[Key | None, TierLoad] = {}
        for load in order:
            unread_bytes = load.unread_bytes(after=first_to_read.get(load.next_key))
            until_end_s = ahead_s + meter.seconds_for(unread_bytes)
            margin = 1 if load in earlier else MARGIN
            if now + until_end_s * margin <= load.due_at:
                in_time.append(load)
                ahead_s = until_end_s
                first_to_read.setdefault(load.next_key, load)
        return in_time
