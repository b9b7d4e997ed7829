"""A real SGLang server on the CPU, from its own environment."""

import os
import tempfile
import time
from pathlib import Path

from tests.support.pools import free_port, wait_until
from tests.support.servers import ServerProcess
from tests.support.vllm_server import Answer, tokens
from vllm_kvplug.cli.flags import EngineName, engine_flags

ROOT = Path(__file__).parents[2]
# Resolved, since SGLang rebuilds its page hash whenever it is imported from another path.
BIN = (ROOT / ".venv-sglang").resolve() / "bin"
ENVIRONMENT = {
    "PATH": f"{BIN}:{os.environ['PATH']}",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # vLLM's environment has another numba, and each would discard what the other compiled.
    "NUMBA_CACHE_DIR": str(BIN.parent / "numba-cache"),
    "OMP_NUM_THREADS": "1",
    # SGLang asks which cores each rank gets, unless every rank has a NUMA node.
    "SGLANG_CPU_OMP_THREADS_BIND": "|".join([",".join(map(str, os.sched_getaffinity(0)))] * 2),
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
CACHE_TOKENS = 4096
FLAGS = f"""
    --host 127.0.0.1 --device cpu --attention-backend torch_native
    --grammar-backend none --skip-server-warmup --sleep-on-idle
    --page-size 16 --max-total-tokens {CACHE_TOKENS} --max-running-requests 4 --enable-cache-report
""".split()
_STATES = ["--max-mamba-cache-size", "32", "--mamba-track-interval", "64"]
FAMILIES = {
    "dense": ({}, []),
    "window": ({"PLAIN_CPU_FAMILY": "window"}, []),
    "mla": ({"PLAIN_CPU_FAMILY": "mla"}, []),
    "small-gdn": (
        {"PLAIN_CPU_FAMILY": "gdn", "SGLANG_MAMBA_CONV_DTYPE": "float16"},
        ["--dtype", "float16", *_STATES],
    ),
    **dict.fromkeys(["llama", "qwen2", "qwen3"], ({}, [])),
    "gemma3_text": ({"PLAIN_CPU_FAMILY": "window"}, []),
    "qwen3_next": ({"PLAIN_CPU_FAMILY": "gdn"}, _STATES),
}
"""The environment and flags with which each of `tiny_models` runs."""


def linker_flags(pool, **settings):
    patient = {"autostart": False, "lookup_timeout": 30, "pool_timeout": 30}
    return engine_flags(EngineName.SGLANG, {"socket": str(pool.socket), **patient, **settings})


class SglangServer(ServerProcess):
    """`with SglangServer(family, model, *flags) as server:`. Leaving it is a SIGKILL."""

    def __init__(self, family, model, *flags, overlap=False):
        env, family_flags = FAMILIES[family]
        port, self._folder = free_port(), tempfile.TemporaryDirectory(prefix="sglang")
        command = [BIN / "sglang", "serve", "--model-path", model]
        command += ["--port", port, "--nccl-port", free_port(), *FLAGS, *family_flags, *flags]
        if "--speculative-algorithm" in flags:
            env = env | {"PLAIN_CPU_FAMILY": "eagle"}
        if not overlap:
            command.append("--disable-overlap-schedule")
        if not (Path(model) / "tokenizer.json").exists():
            command.append("--skip-tokenizer-init")
        meeting = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._folder.name}/ranks"}
        super().__init__(command, port, ENVIRONMENT | env | meeting, "/model_info")

    def complete(self, prompt, max_tokens=4, **fields):
        body = {
            "input_ids": prompt,
            "sampling_params": {"max_new_tokens": max_tokens, "temperature": 0, "ignore_eos": True},
            "return_logprob": True,
            "top_logprobs_num": 20,
        }
        started = time.perf_counter()
        response = self.http.post("/generate", json=body | fields)
        seconds = time.perf_counter() - started
        assert response.is_success, response.text
        answer = response.json()
        facts = answer["meta_info"]
        logprobs = [{token: p for p, token, _ in top} for top in facts["output_top_logprobs"]]
        return Answer(prompt, answer["output_ids"], logprobs, facts["cached_tokens"], seconds)

    def chat(self, messages, max_tokens=2, **fields):
        """Through the chat API, so the answer's tokens are words."""
        body = {"model": "default", "messages": messages, "max_tokens": max_tokens}
        body |= {"temperature": 0, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
        started = time.perf_counter()
        response = self.http.post("/v1/chat/completions", json=body | fields)
        seconds = time.perf_counter() - started
        assert response.is_success, response.text
        answer = response.json()
        steps = answer["choices"][0]["logprobs"]["content"]
        logprobs = [{top["token"]: top["logprob"] for top in s["top_logprobs"]} for s in steps]
        reused = (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return Answer(messages, [step["token"] for step in steps], logprobs, reused, seconds)

    def cold(self, prompt, max_tokens=2):
        """A fresh salt rules out every cache."""
        answer = self.complete(prompt, max_tokens, cache_salt=os.urandom(16).hex())
        assert answer.reused == 0
        return answer

    def forget(self):
        """Crowd out SGLang's own cache. /flush_cache would also leave the shared namespace."""
        for _ in range(4):
            self.cold(tokens(CACHE_TOKENS // 4 + 32, seed=0), max_tokens=1)

    def finish_stores(self):
        """SGLang flushes only once it is idle, with no store running."""
        wait_until(lambda: self.http.post("/flush_cache").is_success)
