"""Answers the queries that may wait: for a tier, or for another engine's store."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from msgspec.structs import replace

from vllm_kvplug.daemon.requests import RequestHandler
from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.prefix.queries import (
    Across,
    Announce,
    Answers,
    Fetch,
    ScopedAnswer,
    ScopedQuery,
    TierQuery,
)
from vllm_kvplug.rpc.protocol import Reply
from vllm_kvplug.storage.tasks import spawn

if TYPE_CHECKING:
    from vllm_kvplug.daemon.server import Server

WaitingQuery = TierQuery | Across | Announce


def must_wait(server: Server, query: WaitingQuery) -> bool:
    return query.wait_s > 0 and (server.tiers is not None or _is_expected(query))


async def answer(server: Server, handler: RequestHandler, query: WaitingQuery) -> Reply:
    if isinstance(query, Across):
        return await _answer_across(server, handler, query)
    if not isinstance(query, Announce):
        return await _answer(server, handler.scope, query)
    server.pool.directory.announce(query.model, query.advert, query.may_displace)
    if server.tiers:
        await server.tiers.read_directories(query)
    return handler.handle(query)


async def _answer(server: Server, scope: Scope, query: TierQuery) -> ScopedAnswer:
    if server.tiers and not _is_expected(query):
        return await server.tiers.answer(scope, query)
    assert isinstance(query, Fetch)
    return await server.arrivals.fetch(scope, query)


async def _answer_across(server: Server, handler: RequestHandler, across: Across) -> Reply:
    tasks = {
        index: spawn(_answer(server, handler.scope_of(name), replace(query, wait_s=across.wait_s)))
        for index, (name, query) in enumerate(zip(across.namespaces, across.queries, strict=True))
        if isinstance(query, TierQuery)
    }
    if tasks:
        until = asyncio.FIRST_COMPLETED if _is_expected(across) else asyncio.ALL_COMPLETED
        await asyncio.wait(tasks.values(), return_when=until)
    answers = []
    for index, (name, query) in enumerate(zip(across.namespaces, across.queries, strict=True)):
        is_answered = index in tasks and not tasks[index].cancel()
        answers.append(tasks[index].result() if is_answered else handler.answer(name, query))
    return Answers(answers)


def _is_expected(query: ScopedQuery | WaitingQuery) -> bool:
    if isinstance(query, Across):
        return all(map(_is_expected, query.queries))
    return isinstance(query, Fetch) and query.is_expected
