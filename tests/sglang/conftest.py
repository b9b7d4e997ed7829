from importlib.util import find_spec

# `make test-sglang` runs those in SGLang's environment, and the rest in vLLM's.
collect_ignore = ["cpu_platform", *([] if find_spec("sglang") else ["in_process"])]
