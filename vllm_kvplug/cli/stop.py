"""`kvplug stop`: stop the pool."""

import json

from vllm_kvplug.cli.options import Config, Json, Socket
from vllm_kvplug.client.admin import stop_pool
from vllm_kvplug.config.settings import Settings


def stop(socket: Socket = None, config: Config = None, as_json: Json = False) -> None:
    """Stop the pool and free its memory. A running engine starts another when it needs one.

    Example: kvplug stop
    """
    path = Settings.parse({"socket": socket, "config": config}).socket
    stopped = stop_pool(path)
    if as_json:
        print(json.dumps({"socket": str(path), "stopped": stopped}))
    else:
        print(f"Stopped the pool on {path}." if stopped else f"No pool runs on {path}.")
