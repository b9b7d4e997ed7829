"""HOST:PORT addresses."""

import re
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from vllm_kvplug.config.urls import PORT_OPTIONS, url_options
from vllm_kvplug.errors import ConfigError

_HOST_PORT = re.compile(r"(\[[\w:.%-]+\]|[\w.-]+):[0-9]+")
_EXPECTED = "expected HOST:PORT, such as 10.0.0.5:7700 or [fd00::5]:7700"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> Self:
        """From SCHEME://HOST:PORT, with or without a query."""
        try:
            parts = urlsplit(url)
            host, port = parts.hostname or "", parts.port
            host.encode("idna")  # Fails on a name that the resolver could not encode.
            if _HOST_PORT.fullmatch(parts.netloc) and port is not None and parts.path in ("", "/"):
                return cls(host, port)
        except ValueError:
            pass
        raise ConfigError(_EXPECTED)

    @classmethod
    def parse(cls, text: str) -> Self:
        """From HOST:PORT alone."""
        if not _HOST_PORT.fullmatch(text):
            raise ConfigError(_EXPECTED)
        return cls.of(f"//{text}")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def listen_url(listen: str) -> str:
    """The `listen` setting, validated, as a URL. A bare HOST:PORT becomes //HOST:PORT."""
    url = listen if "://" in listen else f"//{listen}"
    Address.of(url)
    scheme = urlsplit(url).scheme
    if scheme not in ("", "tcp", "rdma"):
        raise ConfigError("expected HOST:PORT, tcp://HOST:PORT or rdma://HOST:PORT")
    if scheme != "rdma" and "?" in url:
        raise ConfigError("options go only after rdma://HOST:PORT")
    url_options(url, *PORT_OPTIONS)
    return url
