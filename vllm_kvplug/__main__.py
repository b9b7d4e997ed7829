"""`python -m vllm_kvplug` is the `kvplug` command."""

from vllm_kvplug.cli.main import main

main()
