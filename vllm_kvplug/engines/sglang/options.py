"""A request's options, and our reply to them. SGLang's `custom_params` must be flat."""

import time

import msgspec

from vllm_kvplug.engines.sglang.interfaces import Req
from vllm_kvplug.prefix.outcome import Outcome
from vllm_kvplug.prefix.owner import Owner, tenant_of
from vllm_kvplug.prefix.requested import RequestOptions, read_options


def options_of(request: Req) -> RequestOptions:
    params = request.sampling_params.custom_params or {}
    ours = {name: params.get(f"kvplug_{name}") for name in ("store", "load", "explain", "pin")}
    return read_options({"kvplug": ours, "lmcache.skip_save": params.get("lmcache.skip_save")})


def owner_of(request: Req) -> Owner:
    """SGLang extends `cache_salt` for a request with media, and keeps the client's apart."""
    age_s = time.perf_counter() - request.time_stats.scheduler_recv_time
    return Owner(tenant_of(request._user_cache_salt), time.time() - age_s)


def attach_explanation(request: Req, outcome: Outcome) -> None:
    """SGLang returns this in `meta_info`, as a list that has an item per output token."""
    info = request.customized_info or {}
    request.customized_info = info | {"kvplug": [msgspec.to_builtins(outcome)]}
