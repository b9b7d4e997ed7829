"""Imports SGLang once, and forks an `sglang serve` for each line of its input.

Imports are most of a start, and SGLang repeats them in each process that it spawns. So here it
forks those too. This runs in SGLang's environment, and ends with its input.
"""

import json
import multiprocessing
import os
import sys


def main():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    import sglang.cli.serve
    import sglang.srt.entrypoints.http_server
    import sglang.srt.models.registry  # noqa: F401

    print("ready", file=replies)
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, file=replies)
        else:
            return serve(*json.loads(line))


def serve(command, env, log):
    from sglang.cli.main import main

    os.setsid()
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(env)
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    sys.argv = command
    main()


if __name__ == "__main__":
    main()
