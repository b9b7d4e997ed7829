"""Multi-turn chat driven by NVIDIA's AIPerf, which puts the server's replies in the history."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

AIPERF = Path(__file__).parents[1] / ".venv-aiperf/bin/aiperf"
TOKENIZER_NAME = "local/tokenizer"
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
TIMEOUT_S = 1200


class Turn(NamedTuple):
    """One request. Its token counts are from the server's `usage`."""

    conversation: str
    index: int
    ttft_ms: float
    prompt_tokens: int
    cached_tokens: int

    @property
    def computed_tokens(self):
        return self.prompt_tokens - self.cached_tokens


def run_chats(server, model_folder, system_prompt, conversations, in_flight):
    """Every `Turn` of `conversations`, each a list of (question, length of the reply in tokens).

    All conversations are open at once and queue for `in_flight` connections, so they take turns.
    TTFT counts from when a request has its connection.
    """
    with tempfile.TemporaryDirectory() as folder:
        folder = Path(folder)
        _write_dataset(folder / "chats.jsonl", conversations)
        _cache_tokenizer(model_folder, folder / "hub")
        command = [AIPERF, "profile", "--url", server.http.base_url, "--model", "model"]
        command += ["--endpoint-type", "chat", "--streaming", "--use-server-token-count"]
        command += ["--extra-inputs", json.dumps({"ignore_eos": True, "temperature": 0})]
        command += ["--input-file", "chats.jsonl", "--custom-dataset-type", "multi_turn"]
        command += ["--system-prompt", system_prompt, "--tokenizer", TOKENIZER_NAME]
        command += ["--dataset-sampling-strategy", "sequential", "--random-seed", 0]
        command += ["--conversation-num", len(conversations), "--concurrency", len(conversations)]
        # Far above the real rate. With no rate at all, AIPerf's dispatch loop spins on a core.
        command += ["--request-rate", 50, "--arrival-pattern", "constant"]
        command += ["--workers-max", 1, "--record-processors", 1, "--ui", "none"]
        command += ["--no-gpu-telemetry", "--no-server-metrics", "--artifact-dir", "results"]
        env = os.environ | OFFLINE | {"HF_HUB_CACHE": str(folder / "hub")}
        env["AIPERF_HTTP_CONNECTION_LIMIT"] = str(in_flight)  # Per worker, hence one worker.
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(
            list(map(str, command)), cwd=folder, env=env, timeout=TIMEOUT_S, **output
        )
        assert done.returncode == 0, done.stdout
        records = (folder / "results/profile_export.jsonl").read_text().splitlines()
    assert len(records) == sum(map(len, conversations)), done.stdout
    return [_turn(json.loads(record)) for record in records]


def _write_dataset(path, conversations):
    with path.open("w") as file:
        for number, conversation in enumerate(conversations):
            turns = [{"text": text, "output_length": tokens} for text, tokens in conversation]
            print(json.dumps({"session_id": f"chat-{number}", "turns": turns}), file=file)


def _cache_tokenizer(model_folder, hub_cache):
    """Offline, AIPerf 0.13 takes a tokenizer only from a Hugging Face cache, and no folder."""
    repository, commit = hub_cache / f"models--{TOKENIZER_NAME.replace('/', '--')}", "0" * 40
    shutil.copytree(model_folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)


def _turn(record):
    assert not record.get("error"), record["error"]
    metrics = {name: metric["value"] for name, metric in record["metrics"].items()}
    return Turn(
        conversation=record["metadata"]["conversation_id"],
        index=record["metadata"]["turn_index"],
        ttft_ms=metrics["time_to_first_token"] - metrics["http_req_blocked"],
        prompt_tokens=metrics["usage_prompt_tokens"],
        cached_tokens=metrics["usage_prompt_cache_read_tokens"],
    )
