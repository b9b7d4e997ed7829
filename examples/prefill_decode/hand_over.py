"""What a router does to have one vLLM read a prompt and another answer it.

Usage: python hand_over.py http://10.0.0.1:8000 http://10.0.0.2:8000 < prompt.txt
"""

import json
import sys
from typing import Any
from urllib.request import Request, urlopen


def post(url: str, **body: object) -> Any:
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request, timeout=600) as response:
        return json.load(response)


def hand_over(prefill: str, decode: str, prompt: list[int], **fields: object) -> Any:
    """The decode host's completion of `prompt`."""
    # An engine always computes a prompt's last token itself, so the resume point must lie before.
    if len(prompt) > 1:
        post(f"{prefill}/v1/completions", prompt=prompt[:-1], max_tokens=1)
    return post(f"{decode}/v1/completions", prompt=prompt, **fields)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    prefill, decode = sys.argv[1:]
    prompt = post(f"{prefill}/tokenize", prompt=sys.stdin.read())["tokens"]
    completion = hand_over(prefill, decode, prompt, max_tokens=128)
    print(completion["choices"][0]["text"])
    print(completion["usage"], file=sys.stderr)
