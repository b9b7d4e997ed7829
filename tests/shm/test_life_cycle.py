"""Any order of reservations, commits, pins, clears and deaths, with real bytes in a small pool."""

from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from msgspec.structs import replace

from tests.support.prompts import DENSE, HYBRID, Prompt
from vllm_kvplug.daemon.requests import RequestHandler
from vllm_kvplug.prefix.owner import Owner
from vllm_kvplug.rpc.protocol import Commit, Done, Granted, Release, Retain
from vllm_kvplug.shm.clears import EVERYTHING, Target
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.retention import Rules
from vllm_kvplug.shm.slots import record_extents

POOL_BYTES = 800 << 10
SCOPES = (HYBRID, HYBRID, DENSE, DENSE)

clients = st.integers(0, len(SCOPES) - 1)
picks = st.integers(0, 7)
# Few enough that prompts often share a prefix.
token_lists = st.lists(st.integers(0, 1), max_size=4).map(
    lambda words: [token for word in words for token in [word] * 24]
)


class LifeCycle(RuleBasedStateMachine):
    rules_of_pool = Rules()

    def __init__(self):
        super().__init__()
        self.pool = Pool(POOL_BYTES, rules=self.rules_of_pool)
        self.view = memoryview(bytearray(POOL_BYTES))
        self.sessions = [RequestHandler(self.pool, scope) for scope in SCOPES]
        self.reservations, self.pins, self.prompts = [], [], []

    @rule(client=clients, tokens=token_lists, skip=st.sampled_from([0, 0, 2]), whole=st.booleans())
    def reserve(self, client, tokens, skip, whole):
        session, prompt = self.sessions[client], Prompt.of(tokens, SCOPES[client])
        own_parts = [0, 1 + client] if prompt.scope is HYBRID else [client % 2]
        request = prompt.reserve(None if whole else own_parts, skip)
        granted = session.handle(replace(request, owner=Owner(bytes(tokens[:1]))))
        for slot in granted.chunks + granted.points:
            for start, length in record_extents(slot.extents):
                self.view[start : start + length] = bytes(length)
        self.reservations.append((session, prompt, granted))
        self.prompts.append((client, prompt))

    @rule(client=clients, tokens=token_lists, whole=st.booleans())
    def store(self, client, tokens, whole):
        self.reserve(client, tokens, 0, whole)
        self.end_reservation(len(self.reservations) - 1, commit=True)

    @precondition(lambda self: self.reservations)
    @rule(pick=picks, commit=st.booleans())
    def end_reservation(self, pick, commit):
        session, prompt, granted = self.reservations.pop(pick % len(self.reservations))
        if commit:
            prompt.write(self.view, granted)
        assert session.handle((Commit if commit else Release)(granted.lease)) == Done()

    @precondition(lambda self: self.prompts)
    @rule(pick=picks)
    def pin_what_a_lookup_finds(self, pick):
        client, prompt = self.prompts[-1 - pick % len(self.prompts)]
        session = self.sessions[client]
        chunks, has_point = prompt.found(session.handle)
        whole = chunks == len(prompt.chain) - 1
        prompt = (
            prompt
            if whole and has_point
            else Prompt(prompt.scope, prompt.chain[: chunks + 1], None)
        )
        if chunks or prompt.point:
            granted = session.handle(prompt.pin())
            assert isinstance(granted, Granted)
            self.pins.append((session, prompt, granted))

    @precondition(lambda self: self.pins)
    @rule(pick=picks)
    def unpin(self, pick):
        session, _, granted = self.pins.pop(pick % len(self.pins))
        assert session.handle(Release(granted.lease)) == Done()

    @rule(client=clients)
    def die(self, client):
        self.sessions[client].close()
        self.sessions[client] = RequestHandler(self.pool, SCOPES[client])
        self.pins = [pin for pin in self.pins if not pin[0].closed]
        self.reservations = [held for held in self.reservations if not held[0].closed]

    @rule(target_=st.sampled_from([EVERYTHING, Target("hybrid"), Target("dense", b"\1")]))
    def clear(self, target_):
        self.pool.learn_clears(self.pool.namespaces.clears.plus(target_, 0))
        for client, prompt in self.prompts:
            if target_.model in (None, prompt.scope.model) and not target_.tenant:
                assert prompt.found(self.sessions[client].handle) == (0, False)

    @precondition(lambda self: self.prompts)
    @rule(pick=picks)
    def retain(self, pick):
        client, prompt = self.prompts[-1 - pick % len(self.prompts)]
        assert self.sessions[client].handle(Retain(prompt.chain, [], 600)) == Done()

    @invariant()
    def pinned_bytes_are_right(self):
        assert all(prompt.is_right(self.view, granted) for _, prompt, granted in self.pins)

    @invariant()
    def leases_and_bytes_add_up(self):
        stats, trees = self.pool.stats(), self.pool.trees.values()
        assert stats.pinned_slots == sum(len(g.chunks + g.points) for *_, g in self.pins)
        assert stats.reserved_slots == sum(len(g.chunks + g.points) for *_, g in self.reservations)
        indexed = [entry for tree in trees for entry in tree.entries.values()]
        dropped = [child for entry in indexed for child in entry.children() if child.dropped]
        for entry in dropped:
            assert entry.holds
            dropped += entry.children()
        assert stats.used_bytes == sum(entry.size_bytes for entry in indexed + dropped)
        assert sum(n.size_bytes for n in self.pool.namespaces) == sum(e.size_bytes for e in indexed)

    def teardown(self):
        """Whatever happened, all of the memory can be had again, and the index empties."""
        for session in self.sessions:
            session.close()
        with mock.patch("time.time", return_value=1e10):
            self.pool.retention.expire()
        prompt = Prompt.numbered(9, POOL_BYTES // 16384, DENSE)
        session = RequestHandler(self.pool, DENSE)
        with mock.patch("vllm_kvplug.shm.reservation.MAX_NEW_SHARE", 1):
            assert len(session.handle(prompt.reserve()).chunks) == 2 * (len(prompt.chain) - 1)
        session.close()
        assert not self.pool.trees
        assert not list(self.pool.namespaces)


class LifeCycleUnderRules(LifeCycle):
    rules_of_pool = Rules(tenant_quota=0.45, ttl=3600, pin_budget=0.5)

    @invariant()
    def tenants_keep_to_their_quota(self):
        for tenant in (b"\0", b"\1"):
            used_bytes = sum(n.size_bytes for n in self.pool.namespaces if n.tenant == tenant)
            assert used_bytes <= 0.45 * POOL_BYTES


TestLifeCycle, TestUnderRules = LifeCycle.TestCase, pytest.mark.slow(LifeCycleUnderRules.TestCase)
TestLifeCycle.settings = TestUnderRules.settings = settings(
    max_examples=40, stateful_step_count=40, derandomize=True, deadline=None, database=None
)
