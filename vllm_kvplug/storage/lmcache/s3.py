"""Amazon S3 and servers like it, through LMCache's S3 adapter.

That adapter reports a wrong secret, a missing bucket and an object of the wrong size all as a
miss, so this tier uses boto3 to tell them apart.
"""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import compress
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import boto3
from botocore import exceptions
from botocore.config import Config
from botocore.session import get_session
from lmcache.v1.distributed.key_codec import encode_storage_key

from vllm_kvplug.config.urls import url_options
from vllm_kvplug.errors import ConfigError, TierError
from vllm_kvplug.shm.slots import HEADER_BYTES
from vllm_kvplug.storage.lmcache.adapter import Adapter
from vllm_kvplug.storage.lmcache.tier import QUERY_TIMEOUT_S, AdapterTier
from vllm_kvplug.storage.tier import PROBE, Memory, Record, RecordId

_CREDENTIALS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
# Without permission to list the bucket, a missing object is reported as "AccessDenied".
_ABSENT = ("404", "NoSuchKey", "AccessDenied")
_SCAN_THREADS = 8
_PROBE_INTERVAL_S = 10.0
"""How long lookups may take a rejected login, such as an expired token, for misses."""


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
        endpoint = options.get("endpoint") or _env("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        server = endpoint or f"https://s3.{region}.amazonaws.com"
        scheme, _, host = server.rstrip("/").partition("://")
        if scheme not in ("http", "https") or not host or set(host) & set("@/?#"):
            raise ConfigError("an S3 endpoint is http://HOST:PORT or https://HOST:PORT")
        # Amazon's certificate covers only one label before its own name.
        in_path = bool(endpoint) or "." in bucket
        table = {
            "type": "s3",
            "s3_endpoint": host if in_path else f"{bucket}.{host}",
            "s3_region": region,
            "s3_num_io_threads": 8,
            "s3_prefer_http2": False,
            "disable_tls": scheme == "http",
        }
        prefix = "/".join(filter(None, [bucket if in_path else "", folder, "kvplug"]))
        return cls(f"lmcache+s3://{bucket}{parts.path}".rstrip("/"), table, memory, prefix, in_path)

    def __init__(
        self,
        name: str,
        table: Mapping[str, Any],
        memory: Memory,
        prefix: str = "kvplug",
        bucket_in_path: bool = False,
    ) -> None:
        """The adapter has no path-style addressing, so there the bucket starts `prefix`."""
        if not all(isinstance(table.get(field), str) for field in ("s3_endpoint", "s3_region")):
            raise ConfigError(f"{name} needs an `s3_endpoint` and an `s3_region`")
        self._bucket_in_path = bucket_in_path
        self._host = table["s3_endpoint"].removeprefix("s3://")
        self._bucket = prefix.partition("/")[0]
        if not bucket_in_path:
            self._bucket, _, self._host = self._host.partition(".")
        configured = get_session().get_config_variable("ca_bundle")
        self._ca_bundle = configured or _env("REQUESTS_CA_BUNDLE")
        sys.unraisablehook = _hide_failed_requests
        super().__init__(name, table, memory, prefix)

    def exists(self, ids: Sequence[RecordId], timeout_s: float) -> list[bool]:
        found = super().exists(ids, timeout_s)
        if not all(found) and time.monotonic() - self._probed_at > _PROBE_INTERVAL_S:
            with super()._connected():
                self._probe()
        return found

    def delete_where(self, is_unwanted: Callable[[bytes], bool]) -> int:
        """It takes a GET per record, and the right to list the bucket."""
        client, bucket, deleted = self._client(), self._bucket, 0
        gone = client.exceptions.NoSuchKey  # Not in the threads: each might make its own class.

        def visit(key: str) -> bool:
            with suppress(gone):
                head = client.get_object(
                    Bucket=bucket, Key=key, Range=f"bytes=0-{HEADER_BYTES - 1}"
                )
                if is_unwanted(head["Body"].read()):
                    client.delete_object(Bucket=bucket, Key=key)
                    return True
            return False

        pages = client.get_paginator("list_objects_v2").paginate(
            Bucket=bucket, Prefix=self._key_in_bucket(self._name_prefix)
        )
        try:
            with ThreadPoolExecutor(_SCAN_THREADS) as threads:
                for page in pages:
                    keys = (x["Key"] for x in page.get("Contents", ()) if x["Size"] >= HEADER_BYTES)
                    deleted += sum(threads.map(visit, keys))
        except exceptions.ClientError as error:
            raise TierError(f"it answers {error.response['Error'].get('Code', ''):.64}") from None
        except exceptions.BotoCoreError:
            raise TierError("cannot be reached") from None
        return deleted

    @contextmanager
    def _connected(self) -> Iterator[Adapter]:
        with super()._connected() as adapter:
            try:
                yield adapter
            except TimeoutError:  # The adapter retries a 503 in silence, for longer than we wait.
                self._probe()
                raise

    def _connect(self) -> Adapter:
        self._boto = self._client()
        self._probe()
        # The adapter has no setting for a CA, but reads OpenSSL's variable as it starts.
        with _variable("SSL_CERT_FILE", self._ca_bundle):
            return super()._connect()

    def _probe(self) -> None:
        self._probed_at = time.monotonic()
        # A GET, since the reply to a HEAD has no body to name an error.
        self._ask(self._boto.get_object, PROBE)

    def _why_refused(self, record: Record) -> str:
        with super()._connected():
            self._probe()
        return "the login works, but an upload failed: check its right to put, and any quota"

    def _wrong_size(self, failed: Sequence[Record], timeout_s: float) -> set[Record]:
        present = list(compress(failed, self.exists([r.id for r in failed], timeout_s)))
        with self._connected():
            heads = {record: self._ask(self._boto.head_object, record.id) for record in present}
        return {r for r, head in heads.items() if head and head["ContentLength"] != r.size_bytes}

    def _client(self) -> Any:
        table = self._table
        return boto3.Session().client(
            "s3",
            table["s3_region"],
            endpoint_url=f"{'http' if table.get('disable_tls') else 'https'}://{self._host}",
            aws_access_key_id=table.get("aws_access_key_id"),
            aws_secret_access_key=table.get("aws_secret_access_key"),
            config=Config(
                connect_timeout=QUERY_TIMEOUT_S,
                read_timeout=QUERY_TIMEOUT_S,
                retries={"total_max_attempts": 1},
                s3={"addressing_style": "path" if self._bucket_in_path else "virtual"},
            ),
        )

    def _key_in_bucket(self, path: str) -> str:
        return path.partition("/")[2] if self._bucket_in_path else path

    def _ask(self, request: Any, id: RecordId) -> Any:
        """The reply, or None if absent. Errors show only S3's code: its text may hold keys."""
        key = self._key_in_bucket(encode_storage_key(*self._keys([id])))
        try:
            return request(Bucket=self._bucket, Key=key)
        except exceptions.NoCredentialsError:
            raise ConfigError(f"no credentials: set {_CREDENTIALS}") from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            if re.search("CERTIFICATE_|No such file", str(error)):
                raise ConfigError("its certificate is not trusted: check AWS_CA_BUNDLE") from None
            raise TierError("cannot be reached") from None
        except exceptions.ClientError as error:
            code = error.response["Error"].get("Code", "")
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if code in _ABSENT:
            return None
        if status in (408, 429) or status >= 500:
            raise TierError(f"it answers {code:.64}")
        raise ConfigError(f"it answers {code:.64}: check the bucket, its region, {_CREDENTIALS}")


def _hide_failed_requests(unraisable: "sys.UnraisableHookArgs") -> None:
    """The adapter raises in a callback, which would print a traceback for every miss."""
    if type(unraisable.object).__module__ != "awscrt.s3":
        sys.__unraisablehook__(unraisable)


@contextmanager
def _variable(name: str, value: str | None) -> Iterator[None]:
    """Set an environment variable for the `with` block, unless `value` is None."""
    before = os.environ.get(name)
    if value:
        os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


def _env(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
