"""Learns where messages begin, from the chat template that SGLang's API server renders with."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from sglang.srt.runtime_context import get_model, get_serving

from vllm_kvplug.prefix.marks import ChatMarks


def learn_marks(model_config: Any) -> ChatMarks | None:
    """None if the server has no tokenizer or no usable template."""
    if get_serving().skip_tokenizer_init:
        return None
    from sglang.srt.hf_transformers import get_tokenizer
    from sglang.srt.parser.template_manager import TemplateManager

    serving, model = get_serving(), get_model()
    # Not the scheduler's tokenizer, since loading a template changes it.
    tokenizer = get_tokenizer(
        serving.tokenizer_path,
        tokenizer_mode=serving.tokenizer_mode,
        trust_remote_code=model.trust_remote_code,
        revision=model.revision,
        tokenizer_backend=serving.tokenizer_backend,
    )
    owner = SimpleNamespace(tokenizer=tokenizer, processor=None, model_config=model_config)
    TemplateManager().load_chat_template(owner, serving.chat_template, model.model_path)
    options = {**(serving.default_chat_template_kwargs or {}), "return_dict": False}

    def render(messages: list[dict[str, str]], add_generation_prompt: bool) -> Sequence[int]:
        tokens: Sequence[int] = tokenizer.apply_chat_template(
            messages, add_generation_prompt=add_generation_prompt, tokenize=True, **options
        )
        return tokens

    return ChatMarks.learn(render)
