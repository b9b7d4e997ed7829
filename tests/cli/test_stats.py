"""Watching a pool: `kvplug stats`, Prometheus, and the advice."""

import json
import os
import pty
import re
import signal
import subprocess

import pytest
from msgspec.structs import replace

from tests.support.commands import free_address, kvplug, scrape
from tests.support.pools import PoolProcess, kvplug_after
from tests.support.prompts import DENSE, HYBRID, Prompt
from vllm_kvplug.daemon.requests import RequestHandler
from vllm_kvplug.prefix.outcome import MissCause, Outcome
from vllm_kvplug.prefix.queries import Match
from vllm_kvplug.rpc.protocol import Commit, Release, Served
from vllm_kvplug.shm.pool import Pool

NAME = '[bold]../x"} 9\nkvplug_pool_entries 9\\\x1b[2J\u202e{{m}}'


def serve_requests(prompts, pool_bytes=64 << 20, parts=None, loads=False):
    pool = Pool(pool_bytes)
    session = RequestHandler(pool, HYBRID)
    for prompt in prompts:
        if prompt.found(session.handle)[1] and loads:
            session.handle(Release(session.handle(prompt.pin()).lease))
        session.handle(Commit(session.handle(prompt.reserve(parts)).lease))
    return pool.stats().counters.advice()


DISTINCT = [Prompt.numbered(number) for number in range(30)]
REPEATED = DISTINCT[:3] * 10


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        (DISTINCT, {}, "timestamp"),
        (DISTINCT, {"pool_bytes": 1 << 20}, "timestamp.*Raise pool_size"),
        (REPEATED, {"pool_bytes": 200_000}, "do not fit"),
        (REPEATED, {"parts": [1]}, "Some rank is not storing"),
        (REPEATED, {}, "Check resume_points"),
    ],
)
def test_a_pool_that_stores_but_never_hits_names_the_cause(prompts, options, cause):
    assert re.search(cause, serve_requests(prompts, **options))


def test_there_is_no_advice_after_a_hit_or_before_enough_lookups():
    assert serve_requests(REPEATED, loads=True) is None
    assert serve_requests(DISTINCT[:5]) is None


@pytest.mark.slow
def test_the_advice_is_in_stats_doctor_metrics_and_once_in_the_log():
    with PoolProcess("--metrics", address := free_address()) as pool:
        client = pool.client(HYBRID)
        for prompt in DISTINCT:
            client.call(Match(prompt.chain))
            prompt.store(client)
        for command in ("stats", "doctor"):
            assert "cache_salt" in kvplug(command, "--socket", pool.socket).stdout
        assert pool.log.count("cache_salt") == 1
        assert scrape(address)["kvplug_pool_never_hits",] == 1
        assert DISTINCT[0].load(client)
        assert scrape(address)["kvplug_pool_never_hits",] == 0


@pytest.mark.slow
def test_figures_agree_and_a_models_name_stays_text():
    with PoolProcess("--metrics", address := free_address()) as pool:
        client = pool.client(scope := replace(DENSE, model=NAME))
        prompt = Prompt.numbered(1, 4, scope)
        prompt.store(client)
        assert prompt.load(client)

        metrics = scrape(address)
        assert metrics["kvplug_pool_model_entries", NAME] == metrics["kvplug_pool_entries",] == 4
        assert metrics["kvplug_pool_loaded_bytes_total",] == 4 * 14_000
        told = json.loads(kvplug("stats", "--json", "--socket", pool.socket).stdout)
        assert told["models"] == [{"model": NAME, "chunk_tokens": 16, "entries": 4}]
        assert told["counters"]["stored_bytes"] == 4 * 14_000
        shown = kvplug("stats", "--socket", pool.socket).stdout
        assert r'[bold]../x"} 9\nkvplug_pool_entries 9\\x1b[2J\u202e{{m}}: 4 entries' in shown
        assert sorted(os.listdir(pool.folder)) == ["pool.sock", "pool.sock.lock", "serve.log"]

        with PoolProcess(start=False) as other:
            second = kvplug("serve", "--socket", other.socket, "--metrics", address)
        assert second.returncode == 2
        assert "cannot listen" in second.stderr


@pytest.mark.slow
def test_stats_lead_with_the_token_hit_rate_and_the_causes_of_misses():
    with PoolProcess("--metrics", address := free_address()) as pool:
        outcome = Outcome(1000, 900, 100, 600, "pool", "end", MissCause.NO_RESUME_POINT)
        pool.client(HYBRID).call(Served([outcome], is_private=True))
        shown = " ".join(kvplug("stats", "--socket", pool.socket).stdout.split())
        assert shown.startswith("token hit rate 60.0% of 1,000 prompt tokens: 50.0% loaded")
        assert re.search("30.0% no_resume_point: .* 10.0% not_stored: .* private 1 ", shown)
        metrics = scrape(address)
        assert metrics["kvplug_pool_computed_tokens_total", "no_resume_point"] == 300
        assert metrics["kvplug_pool_private_engines",] == 1


@pytest.mark.slow
def test_a_watch_goes_on_through_a_restart_and_ends_quietly(pool):
    ours, theirs = pty.openpty()
    # A test run in the background inherits an ignored SIGINT.
    watcher = kvplug_after("import signal as s; s.signal(s.SIGINT, s.default_int_handler)")
    command = [*watcher, "stats", "--watch", "--socket", pool.socket]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    watches = [
        subprocess.Popen([*command, "--json"], **pipes),
        subprocess.Popen(command, **pipes),
        subprocess.Popen(command, **pipes | {"stdout": theirs}, env=os.environ | {"TERM": "xterm"}),
    ]
    os.close(theirs)
    with open(ours) as terminal:

        def await_text(text):
            for stream in (watches[0].stdout, watches[1].stdout, terminal):
                assert any(text in line for line in stream)

        try:
            await_text(str(pool.pid))
            pool.kill()
            await_text("no pool answers")
            pool.start()
            await_text(str(pool.pid))
            for watch in watches:
                watch.send_signal(signal.SIGINT)
                assert (watch.communicate()[1], watch.returncode) == ("", 0)
        finally:
            for watch in watches:
                watch.kill()
