"""Makes kvplug work as a child of vLLM's `MultiConnector`, as beside NIXL."""

from typing import Any

from vllm_kvplug.engines.vllm.messages import HandshakeMetadata


def share_handshake(multi: Any, ours: Any) -> None:
    """Have `multi` carry our workers' handshake along with that of its other children.

    Left alone, vLLM 0.32's gives every child the first one's handshake. So do subclasses on 0.35.
    """
    get_others = multi.get_handshake_metadata
    set_others = multi.set_xfer_handshake_metadata_pp_aware

    def deliver(metadata: dict[tuple[int, int], HandshakeMetadata]) -> None:
        ours.start_scheduler(metadata)
        if others := {rank: each.others for rank, each in metadata.items() if each.others}:
            set_others(others)

    multi.get_handshake_metadata = lambda: ours.handshake(get_others())
    multi.set_xfer_handshake_metadata_pp_aware = deliver
