"""Whether a process's memory, descriptors and threads stay flat."""

import os
import re
import statistics
from pathlib import Path

# A peer keeps up to eight idle connections, each with a descriptor and a thread. The disk tier
# keeps a connector of 20 threads for each call ever in flight at once: one may come late.
SLACK = {"memory_kib": 4096, "descriptors": 8, "threads": 8 + 20}


def usage(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return {
        "memory_kib": int(re.search(r"RssAnon:\s+(\d+)", status)[1]),
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": int(re.search(r"Threads:\s+(\d+)", status)[1]),
    }


def trends(samples):
    """For each figure: its median and peak in the second quarter, and its median in the last."""
    quarter = max(len(samples) // 4, 1)
    early, late = samples[quarter : 2 * quarter] or samples, samples[-quarter:]
    return {
        name: {
            "early": statistics.median_low(sample[name] for sample in early),
            "early_peak": max(sample[name] for sample in early),
            "late": statistics.median_low(sample[name] for sample in late),
        }
        for name in SLACK
    }


def grown(trends):
    return [name for name, t in trends.items() if t["late"] > t["early_peak"] + SLACK[name]]
