"""Reads the numbers and layer lists that the configs of most families have."""

from collections.abc import Iterable, Mapping
from typing import Any

from vllm_kvplug.models.shape import ATTENTION, MAX_LAYERS, NO_CACHE, PRESENT, STATE, WINDOW
from vllm_kvplug.sizes import split_quantity

Json = Mapping[str, Any]
Fields = dict[str, Any]

LETTERS = {
    "attention": ATTENTION,
    "full_attention": ATTENTION,
    "sliding_attention": WINDOW,
    "linear_attention": STATE,
    "mamba": STATE,
    "mlp": NO_CACHE,
    "moe": NO_CACHE,
}


class UnknownError(Exception):
    """The config gives no geometry. The message says why."""


def number(config: Json, *names: str, default: int | None = None, least: int = 1) -> int:
    """The value of the first of `names` that is set."""
    for name in names:
        if (value := config.get(name)) is not None:
            return _whole(name, value, least)
    if default is None:
        raise UnknownError(f"its config has no {names[0]}")
    return default


def numbers(config: Json, name: str) -> list[int]:
    return [_whole(f"an item of {name}", each, least=0) for each in items(config, name)]


def items(config: Json, name: str) -> list[Any]:
    if not isinstance(value := config.get(name), list | tuple):
        raise UnknownError(f"its config has no list {name}")
    return list(value)


def section(config: object, name: str) -> Json:
    if not isinstance(config, Mapping) or not isinstance(value := config.get(name), Mapping):
        raise UnknownError(f"its config has no {name}")
    return value


def layer_count(config: Json) -> int:
    count = number(config, "num_hidden_layers", "n_layer")
    if count > MAX_LAYERS:
        raise UnknownError(f"it has more than {MAX_LAYERS:,} layers")
    return count


def layer_letters(kinds: object, letters: Mapping[str, str] = LETTERS) -> str:
    if not isinstance(kinds, list | tuple | str):
        raise UnknownError("its config does not list the types of its layers")
    for kind in kinds:
        if not isinstance(kind, str) or kind not in letters:
            raise UnknownError(f"it has a layer of type {kind!r:.40}")
    return "".join(letters[kind] for kind in kinds)


def periodic_layers(
    config: Json, other: str, period: int, letters: Mapping[str, str] = LETTERS
) -> str:
    """From `layer_types`. By default, each `period`-th is full attention and the rest `other`."""
    count = layer_count(config)
    if kinds := config.get("layer_types"):
        return layer_letters(kinds, letters)[:count]  # Some configs go on to list MTP layers.
    return "".join(other if n % period else ATTENTION for n in range(1, count + 1))


def marks(present: Iterable[object]) -> str:
    """The `layers` of an `Extra`, from whether each layer has it."""
    return "".join(PRESENT if each else NO_CACHE for each in present)


def attention(config: Json, *, head_dim_is_implied: bool = True) -> Fields:
    heads = number(config, "num_attention_heads", "n_head")
    implied = None
    if head_dim_is_implied and config.get("head_dim") is None:
        implied = number(config, "hidden_size", "n_embd") // heads
    return {
        "kv_heads": number(config, "num_key_value_heads", default=heads),
        "head_dim": number(config, "head_dim", "attention_head_dim", default=implied),
    }


def latent(config: Json) -> Fields:
    return {"dim": number(config, "kv_lora_rank") + number(config, "qk_rope_head_dim", least=0)}


def _whole(name: str, value: object, least: int) -> int:
    amount, unit = split_quantity(value) or (-1, "")
    if unit or amount < least or amount % 1:
        raise UnknownError(f"{name} is {value!r:.40}, not a {'positive ' * least}whole number")
    return int(amount)
