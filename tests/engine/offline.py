"""A batch script: one prompt from standard input, through an `LLM` in this process."""

import json
import os
import sys

from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

if __name__ == "__main__":
    given = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args()
    llm = LLM(
        given.model,
        kv_transfer_config=given.kv_transfer_config,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=4096,
        kv_cache_memory_bytes=16 << 20,
        gpu_memory_utilization=0.05,
    )
    prompt = json.load(sys.stdin)
    sampling = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    (result,) = llm.generate({"prompt_token_ids": prompt}, sampling)
    transcript = [*prompt, *result.outputs[0].token_ids]
    print("RESULT", json.dumps([result.num_cached_tokens, transcript]), flush=True)
    os._exit(0)  # No shutdown hook may finish the stores for it.
