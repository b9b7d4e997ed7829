"""Restarts a real pool, with a successor that a test can break at a chosen step."""

import json
import shlex

from tests.support.commands import kvplug
from tests.support.pools import kvplug_after
from vllm_kvplug.client.admin import restart_pool


def restart(pool, prelude=None, **overrides):
    """As `kvplug restart` does, without its start-up time. `prelude` changes the successor."""
    command = None
    if prelude:
        command = pool.folder / "successor"
        command.write_text(f'#!/bin/sh\nexec {shlex.join(kvplug_after(prelude))} "$@"\n')
        command.chmod(0o700)
    return restart_pool(pool.settings_with(pool_command=command), overrides)


def restart_command(pool, *flags, env=None):
    result = kvplug("restart", "--json", "--socket", pool.socket, *flags, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def before(method, statement):
    """A prelude that runs `statement` before a method of `IndexAdoption`."""
    return (
        "import os, signal, time\n"
        "from vllm_kvplug.daemon.restart.adopt import IndexAdoption as A\n"
        f"def changed(*arguments, real=A.{method}):\n"
        f"    {statement}\n"
        "    return real(*arguments)\n"
        f"A.{method} = changed"
    )
