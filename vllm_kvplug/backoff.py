"""The one retry policy: delays that double while faults keep coming."""

import math
import time

_QUIET_S = 60.0


class Backoff:
    def __init__(self, first_s: float = 0.25, longest_s: float = 10.0) -> None:
        self._first_s, self._longest_s = first_s, longest_s
        self._faulted_at = -math.inf
        self.delay_s = first_s

    def take_delay_s(self) -> float:
        """The delay before the next attempt. The one after it is twice as long."""
        delay_s, self.delay_s = self.delay_s, min(2 * self.delay_s, self._longest_s)
        return delay_s

    def reset(self) -> None:
        self.delay_s = self._first_s

    def note_fault(self) -> bool:
        """True for the first fault after a quiet minute, which is the one worth logging."""
        before, self._faulted_at = self._faulted_at, time.monotonic()
        if is_first := self._faulted_at - before > _QUIET_S:
            self.reset()
        return is_first
