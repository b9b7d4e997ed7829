import pytest

from tests.support.protocols import missing_members
from tests.support.rig.blueprint import HYBRID, tokens
from vllm_kvplug.engines.vllm import interfaces

pytestmark = pytest.mark.rig


def test_vllms_objects_have_the_members_that_our_protocols_name(start):
    engine = start(HYBRID)
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import KVConnectorOutput

    job, manager = engine.submit(tokens(100)), engine.scheduler.kv_cache_manager
    objects = {
        "VllmRequest": engine.scheduler.requests[job.id],
        "BlockPool": manager.block_pool,
        "KVCacheManager": manager,
        "KVCacheBlocks": manager.empty_kv_cache_blocks,
        "SchedulerOutput": SchedulerOutput.make_empty(),
        "KVConnectorOutput": KVConnectorOutput(),
    }
    assert missing_members(interfaces, objects) == []
    assert "BlockPool.touch" in missing_members(interfaces, objects | {"BlockPool": manager})
