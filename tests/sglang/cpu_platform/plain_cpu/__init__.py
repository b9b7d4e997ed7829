"""An SGLang platform that runs models on any CPU. It changes no cache or scheduler code."""

import importlib
import os


def activate():
    return "plain_cpu.platform.PlainCpu"


def mend():
    """Apply the one module that `PLAIN_CPU_FAMILY` names. Dense models need none."""
    if family := os.environ.get("PLAIN_CPU_FAMILY"):
        importlib.import_module(f"plain_cpu.{family}").apply()
