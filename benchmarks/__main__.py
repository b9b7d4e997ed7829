"""Writes docs/performance.md: `python -m benchmarks [NAME ...]`, by default with all of them.

A benchmark that is not named, or that fails, keeps the section it has.
"""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/performance.md"
TITLES = {
    "chat": "Multi-turn chat",
    "hand_over": "Prefill and decode, beside NIXL",
    "no_hits": "Throughput with no hits",
    "serving": "TTFT of a repeated prompt",
    "hit_rate": "Hit rate",
    "copy_vs_memcpy": "Copy speed relative to memcpy",
    "copy_vs_lmcache": "Copy speed relative to LMCache",
    "copy_host_time": "Host time of a GPU copy",
    "siblings": "Sharing between deployments",
    "scheduler": "Time in vLLM's scheduler",
    "pool": "The pool's index and memory",
    "restart": "The pause of a restart",
    "disk_tier": "The disk tier",
    "tier_load": "A tier under load",
    "tcp_tier": "A peer over TCP",
    "sglang_pages": "SGLang's page size",
}
INTRODUCTION = """\
# Performance

`make bench` measures all of this and writes this page; `make bench ONLY="chat pool"` updates
some sections. The systems being compared alternate within one run. Unless its section says
otherwise, a figure is the median over rounds, with the lowest and highest in parentheses. All
figures are from CPUs and loopback.
"""


def hardware():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    processor = name[1] if name else platform.machine()
    return f"{os.cpu_count()} cores of {processor}, with {memory_gib:.0f} GiB"


def section(name):
    """Each runs in a process of its own, so that none inherits another's heap or threads.

    Its report comes back in a file, since engines log to standard output.
    """
    print(f"Measuring: {TITLES[name]}...", flush=True)
    with NamedTemporaryFile("r") as file:
        script = f"from benchmarks.{name} import report; open({file.name!r}, 'w').write(report())"
        if subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode:
            return None
        report = file.read().strip()
    print(report)
    return f"\n{report}\n\nMeasured by `make bench ONLY={name}`, on {hardware()}.\n"


def main(names):
    if unknown := set(names) - set(TITLES):
        sys.exit(f"no benchmark is named {unknown.pop()}; there are {', '.join(TITLES)}")
    _, *old = re.split(r"\n## (.*)\n", PAGE.read_text() if PAGE.exists() else "")
    sections, failed = dict(zip(old[::2], old[1::2], strict=True)), []
    for name in names or TITLES:
        if (text := section(name)) is None:
            failed.append(name)
            continue
        sections[TITLES[name]] = text
        body = (
            f"\n## {title}\n{sections[title]}" for title in TITLES.values() if title in sections
        )
        PAGE.write_text(INTRODUCTION + "".join(body))
    if failed:
        sys.exit(f"not measured: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
