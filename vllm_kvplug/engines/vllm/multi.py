"""Makes kvplug work as a child of vLLM's `MultiConnector`, as beside NIXL."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata

from vllm_kvplug.engines.vllm.messages import Introduction


@dataclass(frozen=True)
class SharedHandshake(KVConnectorHandshakeMetadata):
    ours: Introduction
    theirs: KVConnectorHandshakeMetadata | None


def share_handshake(multi: Any, ours: Any) -> None:
    """Carry our workers' introductions beside whatever `multi` carries for its other children.

    vLLM 0.32's gives every child the handshake of the first, and so do subclasses on 0.35.
    """
    get_theirs = multi.get_handshake_metadata
    set_theirs = multi.set_xfer_handshake_metadata_pp_aware

    def get() -> SharedHandshake:
        return SharedHandshake(ours.introduction, get_theirs())

    def deliver(metadata: dict[tuple[int, int], SharedHandshake]) -> None:
        ours.meet_workers({rank: shared.ours for rank, shared in metadata.items()})
        if theirs := {rank: shared.theirs for rank, shared in metadata.items() if shared.theirs}:
            set_theirs(theirs)

    multi.get_handshake_metadata, multi.set_xfer_handshake_metadata_pp_aware = get, deliver
