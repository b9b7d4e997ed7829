"""Where resume points are worth keeping.

A recurrent state is many times the size of a chunk, so points are kept sparsely. `step_tokens`
is the grid on which the engine can provide one.
"""

from vllm_kvplug.prefix.lookup import Hit
from vllm_kvplug.projection.geometry import Geometry


def boundary_position(geometry: Geometry, limit: int, step_tokens: int) -> int:
    """The last position up to `limit`, the prompt's last token, to keep a point at; or 0."""
    position = limit - limit % step_tokens
    return position if is_worth_a_point(geometry, position) else 0


def branch_position(geometry: Geometry, hit: Hit, reused_tokens: int, step_tokens: int) -> int:
    """Where the prompt leaves a stored chain, if that is past all it reuses; or 0."""
    position = hit.matched_tokens - hit.matched_tokens % step_tokens
    return position if geometry.needs_point and position > reused_tokens else 0


def is_worth_a_point(geometry: Geometry, position: int) -> bool:
    """Whether a point can lie at `position`, and would restore more than chunks do."""
    if position <= 0 or position % geometry.position_step_tokens:
        return False
    return geometry.needs_point or position % geometry.chunk_tokens != 0
