"""A tokenizer and a chat template for the tiny models. One word is one token, so texts round-trip.

Like Qwen's and Kimi's, the template opens a reply with `<think>` and leaves reasoning out of the
history, and it renders a tool call anew from its name and arguments. So a next turn never repeats
the tokens that the engine generated.
"""

import random

from tests.support.tiny_models import VOCABULARY

SPECIAL_TOKENS = ["<pad>", "<s>", "<|im_end|>", "<|im_start|>", "<unk>"]
TEMPLATE_WORDS = ["system", "user", "assistant", "tool", "<think>", "<tools>", "<tool_call>"]
TEMPLATE_WORDS += ["Name", "Count"]  # So that kvplug's probe questions do not both read <unk>.
WORDS = [f"w{index}" for index in range(len(SPECIAL_TOKENS + TEMPLATE_WORDS), VOCABULARY)]

DROPS_REASONING = """\
{%- for message in messages %}
<|im_start|> {{ message.role }} {{ message.content or "" }}
{%- if loop.first and tools %} <tools>
{%- for tool in tools %} {{ tool.function.name }} {{ tool.function.description }}{% endfor %}
{%- endif %}
{%- for call in message.tool_calls or [] %} <tool_call> {{ call.function.name }}
{%- for name, value in call.function.arguments.items() %} {{ name }} {{ value }}{% endfor %}
{%- endfor %} <|im_end|>
{%- endfor %}
{%- if add_generation_prompt %} <|im_start|> assistant <think>{% endif %}"""
GENERATION_PROMPT_TOKENS = 3
KEEPS_REPLIES = DROPS_REASONING.replace(" <think>", "")


def words(count, seed):
    """A text of `count` tokens."""
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def chat_tokenizer(template=DROPS_REASONING):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: at for at, word in enumerate(SPECIAL_TOKENS + TEMPLATE_WORDS + WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="<|im_end|>",
        unk_token="<unk>",
        additional_special_tokens=["<|im_start|>"],
        chat_template=template,
    )


def add_chat_template(folder, template=DROPS_REASONING):
    """Make the tiny model in `folder` a chat model."""
    chat_tokenizer(template).save_pretrained(folder)
    return folder
