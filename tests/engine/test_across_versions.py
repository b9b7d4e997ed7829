"""Real servers of vLLM 0.32 and 0.35 continue each other's conversations.

By default it serves the GDN hybrid, and Llama, for which 0.35 runs Transformers' code. With
TEST_EVERY_MODEL=1 it serves all of `version_models`, which takes about ten minutes.
"""

import os
from functools import partial

import pytest

from tests.engine.turns import assert_resumes, computed_tokens, next_turn
from tests.support.controls import memory_of, written_by, zeroed
from tests.support.forked_vllm import ForkedVllm
from tests.support.mla_model import MLA_PLATFORM, MlaVllm
from tests.support.pools import PoolProcess
from tests.support.version_models import ARCHITECTURES, MLA, build_architecture
from tests.support.vision_models import WITH_VISION, VisionVllm
from tests.support.vllm35_server import Vllm35
from tests.support.vllm_server import RIGHT_GAP, connector_flags, started_together, tokens

pytestmark = pytest.mark.engine

USUAL = "Qwen3NextForCausalLM", "LlamaForCausalLM"
OTHER = {"0.32": "0.35", "0.35": "0.32"}


@pytest.fixture(scope="module")
def shared_pool():
    with PoolProcess(size="256MiB") as pool:
        yield pool


@pytest.fixture(scope="module", params=ARCHITECTURES if os.getenv("TEST_EVERY_MODEL") else USUAL)
def servers(request, shared_pool, tmp_path_factory):
    model = build_architecture(request.param, tmp_path_factory.mktemp("model"))
    # With AVX512-bf16, vLLM makes the temporal state float32 whatever the model's default.
    flags = model, *connector_flags(shared_pool), "--mamba-ssm-cache-dtype", "float32"
    sizes = {"cache_bytes": 64 << 20, "max_tokens": 2048}
    old, new = partial(ForkedVllm, *flags, **sizes), partial(Vllm35, *flags, **sizes)
    if request.param == MLA:
        old, new = partial(MlaVllm, *flags), partial(new, platform=MLA_PLATFORM)
    if request.param in WITH_VISION:
        old, new = partial(VisionVllm, *flags, **sizes), partial(new, has_vision=True)
    with started_together(old, new) as both:
        versions = [each.http.get("/version").json()["version"][:4] for each in both]
        yield dict(zip(versions, both, strict=True))


def stored(server, seed):
    answer = server.complete(tokens(300, seed))
    assert answer.reused == 0
    server.forget()
    return answer


def test_a_conversation_moves_to_the_newer_version_and_back_at_the_exact_token(servers):
    old, new = servers["0.32"], servers["0.35"]
    second = assert_resumes(new, stored(old, "upgrade"))
    new.forget()
    assert_resumes(old, second)


@pytest.mark.parametrize("writer", OTHER)
def test_wrong_records_would_show(servers, shared_pool, writer):
    reader, memory, answers = servers[OTHER[writer]], memory_of(shared_pool), []
    words = written_by(lambda: answers.append(stored(servers[writer], writer)), memory)
    prompt, no_store = next_turn(*answers), {"kvplug": {"store": False}}
    with zeroed(memory, words):
        answer = reader.complete(prompt, 1, kv_transfer_params=no_store)
    assert answer.reused == computed_tokens(*answers)
    assert answer.gap(reader.cold(prompt, 1)) > 2 * RIGHT_GAP
