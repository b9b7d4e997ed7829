"""A real `vllm serve` on the CPU, and the comparison of its answers."""

import json
import os
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.pools import free_port, wait_until
from tests.support.servers import ServerProcess

RIGHT_GAP = 0.25
"""bf16 rounding moves a log-probability by up to half of this, and wrong KV by much more."""

VLLM = Path(sys.executable).with_name("vllm")
CONNECTOR = {"kv_connector": "KVPlugConnector", "kv_role": "kv_both"}
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_WAIT_POLICY": "PASSIVE",  # Spinning threads crawl on a busy host.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_SERVER_DEV_MODE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}


def tokens(count, seed):
    generator = random.Random(seed)
    return [generator.randrange(10, 2048) for _ in range(count)]


def connector_flags(pool, **settings):
    ours = {
        "socket": str(pool.socket),
        "autostart": False,
        "lookup_timeout": 30,
        "pool_timeout": 30,
    }
    config = CONNECTOR | {"kv_connector_extra_config": ours | settings}
    return ["--kv-transfer-config", json.dumps(config)]


@dataclass
class Answer:
    prompt: list
    output: list
    logprobs: list
    """The likeliest tokens at each output position."""
    reused: int
    seconds: float
    text: str = ""
    kv_transfer_params: dict | None = None

    @property
    def transcript(self):
        return self.prompt + self.output

    def gap(self, cold):
        """The largest move of a likely token's log-probability, for as long as the texts agree."""
        gaps = []
        for index, (ours, theirs) in enumerate(zip(self.logprobs, cold.logprobs, strict=False)):
            likeliest = sorted(theirs, key=theirs.get, reverse=True)[:5]
            gaps += [
                abs(ours.get(token, min(ours.values())) - theirs[token]) for token in likeliest
            ]
            if self.output[index] != cold.output[index]:
                break
        return max(gaps)


class VllmServer(ServerProcess):
    """`with VllmServer(model, *flags) as server:`. Leaving it is a SIGKILL."""

    def __init__(self, model, *flags, cache_bytes=256 << 20, max_tokens=8192, env=None, vllm=VLLM):
        port = free_port()
        command = [vllm, "serve", model, *flags]
        command += ["--host", "127.0.0.1", "--port", port, "--served-model-name", "model"]
        command += ["--enforce-eager", "--kv-cache-memory-bytes", cache_bytes]
        command += ["--gpu-memory-utilization", 0.05, "--max-model-len", max_tokens]
        command += ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
        if Path(model).is_dir() and not (Path(model) / "tokenizer.json").exists():
            command.append("--skip-tokenizer-init")
        super().__init__(command, port, ENVIRONMENT | (env or {}), "/health")

    def complete(self, prompt, max_tokens=4, **fields):
        body = {"prompt": prompt, "max_tokens": max_tokens, "logprobs": 20}
        response, choice, reused, seconds = self._generate("/v1/completions", body | fields)
        logprobs = (choice["logprobs"] or {}).get("top_logprobs")
        told = response.get("kv_transfer_params")
        return Answer(prompt, choice["token_ids"], logprobs, reused, seconds, choice["text"], told)

    def chat(self, messages, max_tokens=4, **fields):
        body = {
            "messages": messages,
            "max_tokens": max_tokens,
            "logprobs": True,
            "top_logprobs": 20,
        }
        response, choice, reused, seconds = self._generate("/v1/chat/completions", body | fields)
        logprobs = [
            {likely["token"]: likely["logprob"] for likely in position["top_logprobs"]}
            for position in choice["logprobs"]["content"]
        ]
        prompt, text = response["prompt_token_ids"], choice["message"]["content"]
        told = response.get("kv_transfer_params")
        return Answer(prompt, choice["token_ids"], logprobs, reused, seconds, text, told)

    def _generate(self, route, body):
        greedy = {"temperature": 0, "ignore_eos": True}
        as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        started = time.perf_counter()
        response = self.http.post(route, json=greedy | as_ids | body)
        seconds = time.perf_counter() - started
        assert response.is_success, response.text
        (choice,), usage = response.json()["choices"], response.json()["usage"]
        reused = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return response.json(), choice, reused, seconds

    def cold(self, prompt, max_tokens=4):
        """A fresh salt rules out every cache."""
        answer = self.complete(prompt, max_tokens, cache_salt=os.urandom(16).hex())
        assert answer.reused == 0
        return answer

    def complete_all(self, prompts, max_tokens=4):
        with ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(lambda prompt: self.complete(prompt, max_tokens), prompts))

    def forget(self):
        """Empty vLLM's own cache. It can do that only once every store has ended."""
        wait_until(lambda: self.http.post("/reset_prefix_cache").json()["success"])

    @property
    def block_tokens(self):
        """As the connector logged it."""
        return int(re.search(r"is full attention, in blocks of (\d+)", self.log)[1])

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


@contextmanager
def started_together(*starts):
    """The servers that `starts` return. Most of a start is imports, on one core."""
    with ExitStack() as stack:
        with ThreadPoolExecutor(len(starts)) as threads:
            servers = list(threads.map(lambda start: stack.enter_context(start()), starts))
        yield servers
