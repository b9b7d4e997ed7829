"""A second child for a `MultiConnector`. Like NIXL, it insists on a handshake of its own."""

from vllm.distributed.kv_transfer.kv_connector.v1 import base


class Greeting(base.KVConnectorHandshakeMetadata):
    pass


class NoOrders(base.KVConnectorMetadata):
    pass


class Neighbour(base.KVConnectorBase_V1, base.SupportsHMA):
    def get_handshake_metadata(self):
        return Greeting()

    def set_xfer_handshake_metadata_pp_aware(self, metadata):
        self.greetings = list(metadata.values())

    def get_num_new_matched_tokens(self, *_):
        return 0, False

    def build_connector_meta(self, _):
        return NoOrders()

    def request_finished_all_groups(self, *_):
        return False, None

    def _nothing_to_do(self, *args, **kwargs): ...

    start_load_kv = wait_for_layer_load = save_kv_layer = _nothing_to_do
    wait_for_save = update_state_after_alloc = _nothing_to_do


class SynchronousNeighbour(Neighbour):
    """It promises 96 tokens within the request's first step, and loads nothing."""

    def get_num_new_matched_tokens(self, *_):
        return 96, False
