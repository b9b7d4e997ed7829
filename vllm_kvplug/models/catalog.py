"""Where a `Model` comes from: a bundled config, a geometry file, a config.json or the Hub."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Any, get_args

import msgspec

from vllm_kvplug.config.toml_file import read_limited, read_toml
from vllm_kvplug.errors import ConfigError, did_you_mean
from vllm_kvplug.models.derive import derive
from vllm_kvplug.models.shape import Model, State, Table

BUNDLED_FOLDER = Path(__file__).parent
MAX_JSON_BYTES = 16 << 20


@functools.cache
def bundled() -> dict[str, Model]:
    """The bundled configs, by name."""
    return {path.stem: read_model(path) for path in sorted(BUNDLED_FOLDER.glob("*.toml"))}


def match_bundled(model: Model) -> str | None:
    """The name of the bundled config with the same caches, such as a fine-tune's base."""
    if model.unknown:
        return None
    return next((name for name, each in bundled().items() if each.caches == model.caches), None)


def find_bundled(name: str) -> str | None:
    """The bundled config that has this name or Hugging Face id, in any case."""
    for key, model in bundled().items():
        if name.lower() in (key, *map(str.lower, model.repositories)):
            return key
    return None


def bundled_text(name: str) -> tuple[str, str]:
    """The canonical name and the TOML of a bundled config."""
    if (key := find_bundled(name)) is None:
        raise ConfigError(f"{name!r:.200} is not a bundled model; {_suggest_bundled(name)}")
    return key, (BUNDLED_FOLDER / f"{key}.toml").read_text(encoding="utf-8")


def geometry_file(name: str) -> Path | None:
    """The user's own geometry file, if `name` is one."""
    path = Path(os.path.expanduser(name))
    return path.absolute() if path.suffix.lower() == ".toml" and os.path.isfile(path) else None


def resolve(name: str) -> Model:
    """The model that a user named. Its first repository is the one to give an engine."""
    if file := geometry_file(name):
        return read_model(file)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path) and (os.path.exists(path / "config.json") or not find_bundled(name)):
        return _from_config(path / "config.json", served=str(path))
    if os.path.exists(path) and not os.path.isdir(path):
        return _from_config(path, served=str(path.parent) if path.name == "config.json" else None)
    if key := find_bundled(name):
        model = bundled()[key]
        named = tuple(each for each in model.repositories if each.lower() == name.lower())
        return msgspec.structs.replace(model, repositories=named or model.repositories)
    is_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    if is_id and path.suffix.lower() not in (".json", ".toml") and not os.path.isdir(path.parent):
        return _from_config(_download_config(name), served=name)
    raise ConfigError(
        f"{name!r:.200} is not a file, a folder, a Hugging Face id or a bundled model; "
        + _suggest_bundled(name)
    )


def read_model(path: Path) -> Model:
    """A geometry file. Numbers may be quoted."""
    table = read_toml(path)
    try:
        return msgspec.convert(table, Model, strict=False)
    except msgspec.ValidationError as error:
        message = str(error)
        if unknown := re.search(r"unknown field `(.*?)`", message, re.DOTALL):
            nearest = did_you_mean(unknown[1], _keys(Table) - {unknown[1]})
            hint = nearest or "`kvplug models NAME` prints an example"
            message = f"unknown key {unknown[1]!r:.80}; {hint}"
        elif choice := re.search(r"^Invalid enum value .* at `\$\.state\.(\w+)`$", message):
            message += f"; use one of {', '.join(get_args(State.__annotations__[choice[1]]))}"
        raise ConfigError(f"{str(path)!r}: {message.replace('`$.', '`')}") from None


def _keys(table: type[Table]) -> set[str]:
    return set(table.__struct_fields__).union(*map(_keys, table.__subclasses__()))


def _suggest_bundled(name: str) -> str:
    return did_you_mean(name, bundled()) or "`kvplug models` lists those"


def _from_config(path: Path, served: str | None) -> Model:
    model = derive(_read_json(path))
    name = match_bundled(model)
    known = bundled()[name] if name else model
    return msgspec.structs.replace(
        model,
        repositories=(served,) if served else known.repositories,
        chunk_tokens=known.chunk_tokens,
    )


def _read_json(path: Path) -> dict[str, Any]:
    name, data = repr(str(path)), read_limited(path, MAX_JSON_BYTES)
    try:
        # Not msgspec: published configs hold `Infinity`, and json detects BOMs and UTF-16.
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{name} is not valid JSON ({error}); a geometry file's name ends in .toml"
        ) from None
    if not isinstance(config, dict):
        raise ConfigError(f"{name} is not a model's config: it holds no JSON object")
    return config


def _download_config(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "config.json"))
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        raise ConfigError(
            f"cannot get the config.json of {repository} from Hugging Face "
            f"({type(error).__name__}); check the id, set HF_TOKEN if the model is gated, "
            "or give the path of its folder"
        ) from None
