"""The timed rounds of `benchmarks.sglang_pages`, as JSON. Needs SGLang."""

import ctypes
import json
import time
from array import array

import torch
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.radix_cache import RadixKey

from tests.support.pools import PoolProcess
from tests.support.sglang_rig import Rank
from tests.support.vllm_server import tokens

ROUNDS = 5
PAGES = {"1, in order": (1, True), "1": (1, False), "16": (16, False), "64": (64, False)}
"""A page's tokens, and whether pages are handed out in order, as in a fresh server."""
LLAMA = {"num_hidden_layers": 32, "head_dim": 128, "hidden_size": 1024, "num_attention_heads": 8}
DEEPSEEK = {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
CASES = {
    "Llama-3.1-8B": ("dense", LLAMA | {"num_key_value_heads": 8}, 2048),
    "Llama-3.1-8B, one rank of TP8": ("dense", LLAMA | {"num_key_value_heads": 1}, 16384),
    "DeepSeek-V3 (MLA)": ("mla", DEEPSEEK, 3840),
}
"""A family of tiny models, the config that gives it a real model's cache, and a prompt's tokens."""


def timed_round(pool, case, pages, seed):
    (family, config, count), (page, in_order) = CASES[case], PAGES[pages]
    options = {"checkpoint": config, "pools": {"tokens": count}}
    with Rank(pool, family, "--page-size", page, **options) as rank:
        kv, cache, prompt = rank.allocator.get_kvcache(), rank.cache, tokens(count + 1, seed)
        layers = getattr(kv, "kv_buffer", None) or [*kv.k_buffer, *kv.v_buffer]
        marks = torch.tensor(prompt[:count], dtype=torch.int16).view(count, 1, 1)
        if in_order:
            rank.allocator.clear()
        slots, before = rank.allocator.alloc(count), pool.stats().counters
        for number, layer in enumerate(layers):
            layer.view(torch.int16)[slots] = marks + number

        started = time.perf_counter()
        cache.insert(InsertParams(key=RadixKey(array("q", prompt[:count])), value=slots))
        store_s = seconds_until(cache, started, lambda: not cache.linker.pending_offloads)
        rank.evict_everything()
        for layer in layers:
            layer.zero_()

        request, started = rank.request(prompt), time.perf_counter()
        cache.linker.prefetch(request)
        load_s = seconds_until(cache, started, lambda: not cache.linker.prefetches)
        request.init_next_round_input(cache)
        slots = cache.prefix_device_indices(request)
        for number, layer in enumerate(layers):
            if len(slots) != count or (layer.view(torch.int16)[slots] != marks + number).any():
                raise RuntimeError(f"{case} did not come back at page size {page}")

    after = pool.stats().counters
    size_bytes = after.stored_bytes - before.stored_bytes
    return {
        "store_s": store_s,
        "load_s": load_s,
        "memcpy_s": memcpy_seconds(size_bytes),
        "object_bytes": size_bytes // (after.stored_entries - before.stored_entries),
    }


def seconds_until(cache, started, condition):
    while not condition():
        time.sleep(0.0002)
        cache.check_hicache_events()
    return time.perf_counter() - started


def memcpy_seconds(size_bytes):
    source, target = torch.ones(2, size_bytes, dtype=torch.uint8)
    started = time.perf_counter()
    ctypes.memmove(target.data_ptr(), source.data_ptr(), size_bytes)
    return time.perf_counter() - started


def main():
    rounds = {case: {page: [] for page in PAGES} for case in CASES}
    with PoolProcess(size="320MiB") as pool:
        pool.client(None)  # Keeps the memory mapped between rounds, as a running server does.
        timed_round(pool, next(iter(CASES)), "64", seed=-1)  # To warm up.
        for case, pages in rounds.items():
            for seed in range(ROUNDS):
                for page, results in pages.items():
                    results.append(timed_round(pool, case, page, f"{page} {seed}"))
    print(json.dumps(rounds))


if __name__ == "__main__":
    main()
