"""The `--with` option of `kvplug plan`: a second deployment, given as its changes to the first."""

import argparse
import shlex
from dataclasses import asdict, dataclass, fields, replace
from typing import NoReturn, Self

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models.deployed import Deployed, Engine
from vllm_kvplug.models.flags import EngineFlags


@dataclass(frozen=True, slots=True)
class Described:
    """A deployment in the user's words."""

    model: str
    engine: str
    page_size: int | None
    chunk_tokens: str | None
    flags: EngineFlags

    def changed_by(self, text: str) -> Self:
        """`text` holds flags, and may name another model."""
        parser = _Parser(add_help=False, allow_abbrev=False)
        parser.add_argument("model", nargs="?", default=self.model)
        given = asdict(self.flags) | {
            name: getattr(self, name) for name in ("engine", "page_size", "chunk_tokens")
        }
        for name, value in given.items():
            is_text = name in ("engine", "chunk_tokens") or name.endswith("dtype")
            flag = "--" + name.replace("_", "-")
            parser.add_argument(flag, default=value, type=str.lower if is_text else int)
        try:
            values = vars(parser.parse_args(shlex.split(text)))
        except ValueError as error:
            raise ConfigError(f"{text!r:.200} cannot be split into words: {error}") from None
        flags = EngineFlags(*(values.pop(field.name) for field in fields(EngineFlags)))
        return replace(self, flags=flags, **values)

    def deployed(self) -> Deployed:
        chunk_tokens = Settings.parse({"chunk_tokens": self.chunk_tokens}).chunk_tokens
        page_tokens = 1 if self.page_size is None else self.page_size
        engine = Engine.parse(self.engine)
        return Deployed.of(self.model, engine, self.flags, page_tokens, chunk_tokens)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        flags = ", ".join(flag for action in self._actions for flag in action.option_strings)
        advice = f"; it takes a model and {flags}" if "unrecognized" in message else ""
        raise ConfigError(f"{message:.200}{advice}")
