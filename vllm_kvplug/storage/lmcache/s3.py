"""Amazon S3 and servers like it, through LMCache's S3 adapter."""

import os
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.storage.lmcache.tier import AdapterTier
from vllm_kvplug.storage.tier import Memory
from vllm_kvplug.storage.urls import url_options


class S3Tier(AdapterTier):
    revocable = stateless = True

    @classmethod
    def from_url(cls, url: str, memory: Memory) -> Self:
        options, parts = url_options(url, "endpoint", "region"), urlsplit(url)
        bucket, folder = parts.netloc, unquote(parts.path).strip("/")
        if not bucket or ":" in bucket or "@" in folder:
            raise ConfigError(
                "write lmcache+s3://BUCKET/PREFIX, with no @; a server goes in ?endpoint=URL"
            )
        region = options.get("region") or _env("AWS_REGION", "AWS_DEFAULT_REGION") or "us-east-1"
        table: dict[str, Any] = {"type": "s3", "s3_region": region, "s3_num_io_threads": 8}
        path = [folder, "kvplug"]
        if endpoint := options.get("endpoint") or _env("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"):
            scheme, _, host = endpoint.rstrip("/").partition("://")
            if scheme not in ("http", "https") or not host or set(host) & set("@/?#"):
                raise ConfigError("an S3 endpoint is http://HOST:PORT or https://HOST:PORT")
            # The adapter knows only buckets named by host, so here the bucket leads the path.
            path.insert(0, bucket)
            table |= {"s3_endpoint": host, "disable_tls": scheme == "http"}
            table |= {"s3_prefer_http2": False}
        else:
            table |= {"s3_endpoint": f"{bucket}.s3.{region}.amazonaws.com"}
        # Without these two, the adapter has boto3 find credentials, and renew them.
        if not _env("AWS_SESSION_TOKEN"):
            for field in ("aws_access_key_id", "aws_secret_access_key"):
                table[field] = _env(field.upper())
        name = f"lmcache+s3://{bucket}{parts.path}".rstrip("/")
        return cls(name, table, memory, "/".join(filter(None, path)))


def _env(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
