"""The real store behind each tier. A backend listed in test_contract.py must pass the contract."""

import os
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.pools import free_port

ROOT = Path(__file__).parents[2]
TIMEOUT_S = 30


def eventually(condition, limit_s=60):
    deadline = time.monotonic() + limit_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


class Backend:
    """A store in `folder`. After `kill`, `start` brings it back at the same `spec`."""

    spec: str | dict
    """What goes in the `storage` setting."""
    writable = True

    def __init__(self, folder):
        self.folder = folder

    def env(self):
        """Variables that its tier needs."""
        return {}

    def start(self):
        pass

    def kill(self):
        pass

    def close(self):
        self.kill()

    def seed(self, tier, shelf, records):
        """Have the store hold these sealed records."""
        assert tier.put(records, TIMEOUT_S) == [True] * len(records)


class Server(Backend):
    """A backend that is a process on a loopback port."""

    def __init__(self, folder):
        super().__init__(folder)
        self.process = None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def command(self):
        raise NotImplementedError

    def start(self):
        with open(self.folder / "server.log", "ab") as log:
            self.process = subprocess.Popen(self.command(), stdout=log, stderr=log)
        eventually(self._listens)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _listens(self):
        assert self.process.poll() is None, (self.folder / "server.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def need_lmcache():
    if not find_spec("lmcache"):
        pytest.skip("needs LMCache: run scripts/setup-lmcache.sh")


class Files(Backend):
    def files(self):
        return [path for path in self.folder.rglob("*") if path.is_file()]

    def rewrite(self, edit):
        """Pass each stored object through `edit`, behind the tier's back."""
        for path in self.files():
            path.write_bytes(edit(path.read_bytes()))


class Disk(Files):
    """To kill it is to put a plain file in its place."""

    def __init__(self, folder):
        need_lmcache()
        super().__init__(folder / "disk")
        self.spec = f"lmcache+fs://{self.folder}"

    def start(self):
        if self.folder.is_file():
            self.folder.unlink()

    def kill(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.touch()


class Table(Files):
    """An adapter that has no URL of ours: LMCache's file adapter in Python."""

    def __init__(self, folder):
        need_lmcache()
        super().__init__(folder)
        self.spec = {"type": "fs", "base_path": str(folder / "table")}


class Redis(Server):
    password = "dummy-redis-password"

    def __init__(self, folder):
        need_lmcache()
        if not shutil.which("redis-server"):
            pytest.skip("needs a Redis server: apt-get install redis-server")
        super().__init__(folder)
        self.spec = f"lmcache+redis://127.0.0.1:{self.port}"

    def env(self):
        return {"REDIS_PASSWORD": self.password}

    def command(self):
        options = f"--bind 127.0.0.1 --port {self.port} --requirepass {self.password} --save"
        return ["redis-server", *options.split(), "", "--dir", self.folder]

    def client(self):
        import redis

        return redis.Redis("127.0.0.1", self.port, password=self.password)

    def rewrite(self, edit):
        client = self.client()
        for name in client.scan_iter():
            client.set(name, edit(client.get(name)))


class RedisDatabase(Redis):
    """A database other than 0, which takes LMCache's Valkey adapter."""

    def __init__(self, folder):
        super().__init__(folder)
        self.spec += "/3"


class RedisTls(Redis):
    def __init__(self, folder):
        super().__init__(folder)
        self.authority = make_certificates(folder / "certs")
        self.spec = f"lmcache+rediss://127.0.0.1:{self.port}"

    def env(self):
        return super().env() | {"SSL_CERT_FILE": str(self.authority)}

    def command(self):
        files = "--tls-cert-file certs/public.crt --tls-key-file certs/private.key"
        tls = f"--port 0 --tls-port {self.port} --tls-auth-clients no {files}"
        return [*super().command(), *tls.split()]


class ClusterNode(Redis):
    def command(self):
        self.bus_port = free_port()
        return [
            *super().command(),
            "--cluster-enabled",
            "yes",
            "--cluster-port",
            str(self.bus_port),
        ]


class RedisCluster(Backend):
    """Two masters, each with half of the hash slots. The URL names only the first."""

    def __init__(self, folder):
        self.nodes = [ClusterNode(folder / name) for name in ("first", "second")]
        self.spec, self.env = self.nodes[0].spec, self.nodes[0].env

    def start(self):
        first = self.nodes[0]
        for node, slots in zip(self.nodes, [(0, 8191), (8192, 16383)], strict=True):
            node.folder.mkdir()
            node.start()
            node.client().execute_command("CLUSTER ADDSLOTSRANGE", *slots)
            node.client().execute_command("CLUSTER MEET 127.0.0.1", first.port, first.bus_port)
        for client in (node.client() for node in self.nodes):
            eventually(lambda client=client: client.cluster("INFO")["cluster_state"] == "ok")

    def kill(self):
        for node in self.nodes:
            node.kill()


def make_certificates(folder):
    """Write `public.crt` and `private.key` for 127.0.0.1. Returns their CA's certificate."""
    folder.mkdir()
    request = "openssl req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for options in (
        "-subj /CN=ca -keyout ca.key -out ca.crt",
        "-subj /CN=server -keyout private.key -out public.crt -CA ca.crt -CAkey ca.key"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{request} {options}".split(), cwd=folder, check=True, capture_output=True)
    return folder / "ca.crt"


class S3(Server):
    password = "dummy-s3-secret"
    minio = ROOT / ".venv-s3/bin/minio"

    def __init__(self, folder):
        need_lmcache()
        if not self.minio.exists():
            pytest.skip("needs an S3 server: micromamba create -p .venv-s3 minio-server")
        super().__init__(folder)
        (folder / "s3/bucket").mkdir(parents=True)
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.spec = f"lmcache+s3://bucket/some/prefix?endpoint={self.endpoint}"

    def env(self):
        return {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": self.password,
            "AWS_SESSION_TOKEN": "",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def command(self):
        login = f"MINIO_ROOT_USER=dummy MINIO_ROOT_PASSWORD={self.password}"
        quiet = "MINIO_UPDATE=off MINIO_BROWSER=off MINIO_CALLHOME_ENABLE=off MINIO_CI_CD=on"
        options = f"--address 127.0.0.1:{self.port} --certs-dir {self.folder}/certs"
        server = [self.minio, "server", self.folder / "s3", *options.split()]
        return ["env", *login.split(), *quiet.split(), *server]

    def start(self):
        super().start()
        eventually(self._is_ready)

    def client(self, service="s3"):
        import boto3

        login = {"aws_access_key_id": "dummy", "aws_secret_access_key": self.password}
        return boto3.Session().client(service, "us-east-1", endpoint_url=self.endpoint, **login)

    def rewrite(self, edit):
        client = self.client()
        for listed in client.list_objects_v2(Bucket="bucket")["Contents"]:
            place = {"Bucket": "bucket", "Key": listed["Key"]}
            client.put_object(**place, Body=edit(client.get_object(**place)["Body"].read()))

    def connect(self):
        return HTTPConnection("127.0.0.1", self.port)

    def _is_ready(self):
        with closing(self.connect()) as connection:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200


class S3Tls(S3):
    def __init__(self, folder):
        super().__init__(folder)
        self.authority = make_certificates(folder / "certs")
        self.spec = self.spec.replace("http:", "https:")

    def connect(self):
        trust = ssl.create_default_context(cafile=self.authority)
        return HTTPSConnection("127.0.0.1", self.port, context=trust)


class S3Errors(S3):
    """A mock that answers every request with `error`: a status, and S3's code for it."""

    def start(self):
        self.error = 404, "NoSuchKey"
        backend = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                status, code = backend.error
                body = f"<Error><Code>{code}</Code></Error>".encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.send_header("Connection", "close")
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

            do_GET = do_HEAD = answer

        self.server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def kill(self):
        self.server.shutdown()
        self.server.server_close()
