"""Measures how fast a tier delivers bytes while it is busy."""

import time

_DECAY = 0.9
"""Per batch, so the estimate follows about the last ten."""


class ReadMeter:
    def __init__(self) -> None:
        self.batches = self.bytes_in_flight = 0
        self._read_bytes = self._busy_s = 0.0
        self._since = 0.0

    def seconds_for(self, size_bytes: int) -> float:
        """0 until the first batch has been read."""
        return size_bytes * self._busy_s / self._read_bytes if self._read_bytes else 0.0

    @property
    def backlog_s(self) -> float:
        """How long the batches in flight should still take."""
        return max(self.seconds_for(self.bytes_in_flight) - (time.monotonic() - self._since), 0)

    @property
    def is_moving(self) -> bool:
        """Whether batches are ending about as often as expected."""
        quiet_s = time.monotonic() - self._since
        return bool(self._read_bytes) and quiet_s < 1 + 2 * self.seconds_for(self.bytes_in_flight)

    def start(self, size_bytes: int) -> None:
        if not self.batches:
            self._since = time.monotonic()
        self.batches += 1
        self.bytes_in_flight += size_bytes

    def end(self, size_bytes: int, read_bytes: int) -> None:
        self.batches -= 1
        self.bytes_in_flight -= size_bytes
        since, self._since = self._since, time.monotonic()
        if read_bytes:
            self._read_bytes = _DECAY * self._read_bytes + read_bytes
            self._busy_s = _DECAY * self._busy_s + self._since - since
