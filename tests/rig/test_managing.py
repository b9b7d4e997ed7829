"""Clears, tenants and pins, under vLLM's scheduler."""

import pytest

from tests.rig.test_options import with_params
from tests.support.commands import manage
from tests.support.rig.blueprint import DENSE, HYBRID, tokens
from vllm_kvplug.prefix.owner import tenant_of

pytestmark = pytest.mark.rig

both_models = pytest.mark.parametrize("model", [DENSE, HYBRID], ids=["dense", "hybrid"])


@both_models
def test_a_request_that_a_clear_overtakes_is_right_and_leaves_nothing(own_pool, start, model):
    engine = start(model, pool := own_pool())
    (copier,) = engine.copiers
    text = engine.run(tokens(200)).text
    for stage, gate in (("load", copier.loads), ("store", copier.stores)):
        engine.forget()
        gate.clear()
        job = engine.submit(text + tokens(200, seed=1), max_tokens=40)
        engine.step_until(lambda stage=stage: stage in copier.busy)
        manage(pool, "clear", "--all", "--yes")
        engine.finish()
        assert job.finished
        assert pool.stats().used_bytes == 0
    assert engine.run(job.prompt).reused == 0
    assert engine.run(job.prompt + tokens(9, seed=2)).reused == len(job.prompt)


@both_models
def test_a_pin_holds_what_a_request_stores_or_only_reuses(own_pool, start, model):
    engine = start(model, pool := own_pool("8MiB"))
    engine.run(tokens(200), cache_salt="stores", **with_params({"kvplug": {"pin": 600}}))
    for ours in ({}, {"pin": True, "store": False}):
        prompt = tokens(200) + tokens(9 * len(ours), seed=1)
        engine.run(prompt, cache_salt="reuses", **with_params({"kvplug": ours}))
    for junk in (False, -1, "soon", float("nan"), [1]):
        engine.run(tokens(200), cache_salt="junk", **with_params({"kvplug": {"pin": junk}}))
    pinned = {row["tenant"]: row["pinned_bytes"] for row in manage(pool, "ls")["contents"]}
    stores, reuses, junk = (pinned[tenant_of(s).hex()] for s in ("stores", "reuses", "junk"))
    assert stores >= reuses > junk == 0
