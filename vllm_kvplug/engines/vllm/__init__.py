"""The vLLM adapter. `connector.KVPlugConnector` is what vLLM loads."""

import contextlib


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM may call more than once a process."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    with contextlib.suppress(ValueError):  # Already registered.
        KVConnectorFactory.register_connector(
            "KVPlugConnector", "vllm_kvplug.engines.vllm.connector", "KVPlugConnector"
        )
    # This runs in every vLLM where kvplug is installed, so it must never stop one from starting.
    with contextlib.suppress(ImportError):
        from vllm_kvplug.engines.vllm import compat

        compat.hook_multi_connector()
