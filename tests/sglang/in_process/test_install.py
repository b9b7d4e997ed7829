"""Installing kvplug beside SGLang changes none of its pins, and needs no vLLM."""

from importlib.metadata import requires, version
from importlib.util import find_spec

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.sglang


def needs(distribution):
    """Its requirements on this platform, less its extras, by name."""
    return {
        canonicalize_name(need.name): need.specifier
        for need in map(Requirement, requires(distribution) or ())
        if not need.marker or need.marker.evaluate({"extra": ""})
    }


def test_the_versions_that_sglang_asks_for_satisfy_all_that_kvplug_brings():
    sglangs, brought, queue = needs("sglang"), set(), ["vllm-kvplug"]
    while queue:
        for name, ours in needs(queue.pop()).items():
            both = ours & sglangs.get(name, "")
            assert both.contains(version(name), prereleases=True), name
            queue += {name} - brought
            brought.add(name)
    assert {"blake3", "prometheus-client"} <= brought & sglangs.keys()
    assert not brought & {"torch", "triton", "transformers", "vllm"}


def test_these_tests_run_with_no_vllm():
    assert find_spec("vllm") is None
