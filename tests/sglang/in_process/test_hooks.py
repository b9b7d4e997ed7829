"""What the linker needs of SGLang beyond its linker interface."""

import pytest
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from tests.support.protocols import missing_members
from tests.support.sglang_rig import Rank
from tests.support.vllm_server import tokens
from vllm_kvplug import ConfigError
from vllm_kvplug.engines.sglang import interfaces

pytestmark = pytest.mark.sglang

PROMPT = tokens(1000, seed=1)


def test_sglangs_objects_have_the_members_that_our_protocols_name(pool):
    with Rank(pool, "dense") as rank:
        objects = {
            "Req": rank.request(PROMPT),
            "TreeCore": rank.cache.tree_core,
            "RadixCache": rank.cache,
            "PoolTransfer": PoolTransfer(PoolName.KV),
        }
        assert missing_members(interfaces, objects) == []


def test_the_hooks_work_beside_another_plugins_whatever_sglang_plugins_says(pool, monkeypatch):
    # The registry and the method as they are before any linker is built.
    monkeypatch.setenv("SGLANG_PLUGINS", "another")
    wrapper, calls = UnifiedCacheLinkerWrapper, []
    monkeypatch.setattr(
        wrapper, "prefetch", getattr(wrapper.prefetch, "__wrapped__", wrapper.prefetch)
    )
    monkeypatch.setattr(HookRegistry, "_hooks", type(HookRegistry._hooks)(list))
    monkeypatch.setattr(HookRegistry, "_patched", set())

    target = f"{wrapper.__module__}.{wrapper.__name__}.prefetch"
    HookRegistry.register(target, lambda *args: calls.append(args), HookType.BEFORE)
    HookRegistry.apply_hooks()
    for reused in (0, 992):
        with Rank(pool, "dense") as rank:
            assert rank.serve(PROMPT) == reused
    assert len(calls) == 2


def test_an_sglang_that_lacks_a_hooked_method_is_refused(pool, monkeypatch):
    monkeypatch.setattr(UnifiedCacheLinkerWrapper, "_offload_node", lambda self, renamed: None)
    with pytest.raises(ConfigError, match=r"_offload_node\(node_id\)"):
        Rank(pool, "dense")
