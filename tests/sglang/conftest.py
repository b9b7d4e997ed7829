from importlib.util import find_spec

# `make test-sglang-rig` runs those in SGLang's environment. The rest run in vLLM's.
collect_ignore = ["cpu_platform", *([] if find_spec("sglang") else ["in_process"])]
