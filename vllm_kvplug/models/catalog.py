"""Where a `Model` comes from: a bundled config, a geometry file, a config.json or the Hub."""

import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import msgspec

from vllm_kvplug.config.toml_file import read_limited, read_toml
from vllm_kvplug.errors import ConfigError, did_you_mean
from vllm_kvplug.models.derive import derive
from vllm_kvplug.models.shape import Extra, Model, State, Table

BUNDLED_FOLDER = Path(__file__).parent
MAX_JSON_BYTES = 16 << 20
_HUB_ADVICE = (
    "check the id and the network, set HF_TOKEN if the model is gated, "
    "or give the path of its folder"
)


@functools.cache
def bundled() -> dict[str, Model]:
    """The bundled configs, by name."""
    paths = sorted(BUNDLED_FOLDER.glob("*.toml"), key=lambda path: path.stem)
    return {path.stem: read_model(path) for path in paths}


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
        return _from_folder(path)
    if os.path.exists(path) and not os.path.isdir(path):
        is_folders = path.name == "config.json"
        return _from_folder(path.parent) if is_folders else _from_config(_read_json(path))
    if key := find_bundled(name):
        model = bundled()[key]
        named = tuple(each for each in model.repositories if each.lower() == name.lower())
        return msgspec.structs.replace(model, repositories=named or model.repositories)
    is_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    if is_id and path.suffix.lower() not in (".json", ".toml") and not os.path.isdir(path.parent):
        return _from_hub(name)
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
        elif choice := re.search(r"^Invalid enum value .* at `\$\.\S+\.(\w+)`$", message):
            allowed = get_args((State.__annotations__ | Extra.__annotations__)[choice[1]])
            message += f"; use one of {', '.join(allowed)}"
        raise ConfigError(f"{str(path)!r}: {message.replace('`$.', '`')}") from None


def _keys(table: type[Table]) -> set[str]:
    return set(table.__struct_fields__).union(*map(_keys, table.__subclasses__()))


def _suggest_bundled(name: str) -> str:
    return did_you_mean(name, bundled()) or "`kvplug models` lists those"


def _from_folder(folder: Path) -> Model:
    def find(name: str) -> Path | None:
        return folder / name if os.path.exists(folder / name) else None

    return _from_config(_with_quantization(folder / "config.json", find), str(folder))


def _from_hub(repository: str) -> Model:
    find = functools.partial(_download, repository)
    if (config := find("config.json")) is None:
        raise ConfigError(
            f"cannot get the config.json of {repository} from Hugging Face; {_HUB_ADVICE}"
        )
    return _from_config(_with_quantization(config, find), repository)


def _with_quantization(path: Path, find: Callable[[str], Path | None]) -> dict[str, Any]:
    """Older ModelOpt checkpoints have their `quantization_config` in a file of its own."""
    config = _read_json(path)
    if config.get("quantization_config") is None and (beside := find("hf_quant_config.json")):
        config["quantization_config"] = _read_json(beside)
    return config


def _from_config(config: dict[str, Any], *served: str) -> Model:
    model = derive(config)
    name = match_bundled(model)
    chunk_tokens = bundled()[name].chunk_tokens if name else None
    return msgspec.structs.replace(
        model, repositories=served, chunk_tokens=chunk_tokens, config=config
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


def _download(repository: str, name: str) -> Path | None:
    """None if the repository has no such file, or only a cache without it can be reached."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(repository, name))
    except EntryNotFoundError:
        return None
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        raise ConfigError(
            f"cannot get the {name} of {repository} from Hugging Face "
            f"({type(error).__name__}); {_HUB_ADVICE}"
        ) from None
