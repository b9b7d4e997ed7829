"""How a pool was started. Each of its processes passes that on to the next."""

from dataclasses import dataclass
from typing import Any

from vllm_kvplug.daemon.socket_files import Claim


@dataclass(frozen=True, slots=True)
class Invocation:
    given: dict[str, Any]
    """Settings as the user typed them, so that a successor reads a `config` file again."""
    claim: Claim
    idle_exit_s: float | None
    pid_fd: int | None
    """See `stand_in`. None for a pool that an engine started."""
    is_watched: bool
    """Whether something, such as systemd, takes the end of this very process for the pool's."""
