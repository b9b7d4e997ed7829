"""What old weights computed never reaches the pool under the keys of new ones."""

import pytest
from sglang.srt.runtime_context import get_context

from tests.support.sglang_rig import Rank
from tests.support.vllm_server import tokens

pytestmark = pytest.mark.sglang

PROMPT, OTHER = tokens(300, seed=1), tokens(300, seed=2)
LONGER = [*PROMPT, *tokens(300, seed=3)]
HIT = 288


def flush(rank):
    rank.cache.reset()
    rank.allocator.clear()


def update_without_a_flush(rank):
    get_context().override("scheduler.weight_version", weight_version="step-2")


def reattach(rank):
    rank.cache.linker_attachment.detach()
    rank.cache.linker_attachment.attach()


def reused_from_the_pool(rank, prompt):
    rank.evict_everything()
    return rank.serve(prompt)


@pytest.mark.parametrize("event", [flush, update_without_a_flush, reattach])
def test_once_weights_may_have_changed_nothing_is_shared_either_way(pool, event):
    with Rank(pool, "dense") as rank:
        rank.serve(PROMPT)
    with Rank(pool, "dense") as rank:
        event(rank)
        assert rank.serve(PROMPT) == 0
        rank.serve(OTHER)
        assert reused_from_the_pool(rank, OTHER) == HIT
    with Rank(pool, "dense") as rank:
        assert [rank.serve(OTHER), rank.serve(PROMPT)] == [0, HIT]


@pytest.mark.parametrize("family", ["dense", "window", "small-gdn"])
@pytest.mark.parametrize("event", [update_without_a_flush, reattach])
def test_rows_that_the_tree_kept_are_not_stored_nor_any_computed_on_them(pool, family, event):
    with Rank(pool, family) as rank:
        rank.serve(PROMPT)
        event(rank)
        assert rank.serve(LONGER) > 0
        assert reused_from_the_pool(rank, LONGER) == 0


@pytest.mark.parametrize("event", [update_without_a_flush, reattach])
def test_a_flush_lets_stores_resume(pool, event):
    with Rank(pool, "dense") as rank:
        rank.serve(PROMPT)
        event(rank)
        rank.serve(LONGER)
        flush(rank)
        rank.serve(PROMPT)
        assert reused_from_the_pool(rank, PROMPT) == HIT


def test_a_request_that_runs_through_an_update_is_not_stored(pool):
    with Rank(pool, "dense") as rank:
        request = rank.enqueue(PROMPT)
        rank.admit(request)
        update_without_a_flush(rank)
        rank.reply(request, LONGER[len(PROMPT) :])
        assert reused_from_the_pool(rank, LONGER) == 0


def test_a_lookup_from_before_an_update_loads_nothing(pool):
    with Rank(pool, "dense") as rank:
        rank.serve(PROMPT)
        rank.evict_everything()
        request = rank.enqueue(PROMPT)
        update_without_a_flush(rank)
        assert rank.finish(request) == 0
