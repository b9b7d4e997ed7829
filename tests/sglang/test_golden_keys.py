"""Real SGLang servers store a prompt under the keys and labels that the first release used."""

from pathlib import Path

import pytest

from tests.support.fixed_models import build_fixed_model
from tests.support.forked_sglang import ForkedSglang
from tests.support.golden_keys import DiskPool, prompt
from tests.support.sglang_server import SglangServer, linker_flags

pytestmark = pytest.mark.sglang

GOLDEN = Path(__file__).with_name("golden_keys.json")


@pytest.mark.parametrize(("family", "tp"), [("dense", 2), ("window", 1), ("qwen3.5", 1)])
def test_keys_and_labels_are_the_releases(family, tp, tmp_path):
    model = build_fixed_model(family, tmp_path)
    runs_as, settings, prompt_tokens = family, {}, 600
    if family == "qwen3.5":  # A short prompt, since its kernels run in Triton's interpreter.
        runs_as, settings, prompt_tokens = "small-gdn", {"chunk_tokens": 32}, 70
    with DiskPool(tmp_path) as pool:
        flags = ["--tp-size", tp, *linker_flags(pool, **settings)]
        start = SglangServer if family == "window" else ForkedSglang  # One runs the plain command.
        with start(runs_as, model, *flags) as server:
            server.complete(prompt(prompt_tokens), max_tokens=2)
            server.finish_stores()
        pool.assert_stored_as_released(GOLDEN, f"{family}-tp{tp}")
