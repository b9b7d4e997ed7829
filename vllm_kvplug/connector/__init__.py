"""What the vLLM and SGLang adapters share. It imports neither engine."""
