"""How RDMA ports are chosen, and what is refused at start-up."""

import socket
from importlib.util import find_spec

import pytest

from tests.support.clusters import loopback_namespace
from tests.support.pools import PoolProcess
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.storage import verbs
from vllm_kvplug.storage.peer.listener import Listener

WAIT_S = 30


@pytest.fixture
def add_port(monkeypatch, tmp_path):
    """The host has no ports but those added, which sysfs lists and libibverbs does not know."""
    monkeypatch.setattr(verbs, "DEVICES", tmp_path)

    def add(device, port=1, state="4: ACTIVE", link_layer="Ethernet", rate="100 Gb/sec (4X EDR)"):
        (folder := tmp_path / device / "ports" / str(port)).mkdir(parents=True)
        for name, text in {"state": state, "link_layer": link_layer, "rate": rate}.items():
            if text:
                (folder / name).write_text(f"{text}\n")

    return add


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({}, ("fast", 2, "ib")),
        ({"link": "RoCE"}, ("second", 1, "roce")),
        ({"port": "1"}, ("second", 1, "roce")),
        ({"device": "first"}, ("first", 1, "roce")),
        ({"device": "first,second"}, ("second", 1, "roce")),
    ],
)
def test_the_fastest_active_port_that_fits_comes_first(add_port, options, chosen):
    add_port("first", rate="2.5 Gb/sec (1X SDR)")
    add_port("second")
    add_port("fast", 1, state="1: DOWN", rate="800 Gb/sec (4X XDR)")
    add_port("fast", 2, link_layer="InfiniBand", rate="400 Gb/sec (4X NDR)")
    add_port("unplugged", state="1: DOWN", rate=None)
    assert verbs.matching_ports(options)[0][:3] == chosen


@pytest.mark.parametrize("option", ["device=other", "device=", "port=2", "link=ib"])
def test_a_port_that_is_not_there_is_refused_with_those_that_are(add_port, connect, option):
    add_port("only")
    with pytest.raises(ConfigError, match="device=only&port=1&link=roce"):
        connect(f"rdma://127.0.0.1:1?{option}")


@pytest.fixture(params=["reader", "listener", "mooncake"])
def start_rdma(request, source, connect):
    return {
        "reader": lambda: connect("rdma://127.0.0.1:1"),
        "listener": lambda: Listener("rdma://127.0.0.1:0", source),
        "mooncake": lambda: connect("mooncake://127.0.0.1:1?protocol=rdma"),
    }[request.param]


def test_rdma_without_an_active_port_is_refused(add_port, start_rdma):
    add_port("unplugged", state="1: DOWN")
    with pytest.raises(ConfigError, match="active verbs device"):
        start_rdma()


@pytest.mark.slow
def test_rdma_with_a_device_that_cannot_be_opened_is_refused(add_port, start_rdma):
    if not (find_spec("dlslime") and find_spec("mooncake")):
        pytest.skip("needs DLSlime and Mooncake: run scripts/setup-network.sh")
    add_port("hidden")
    with loopback_namespace(), pytest.raises(ConfigError, match=r"hidden.*/dev/infiniband"):
        start_rdma()


def test_mooncake_is_not_let_fall_back_to_tcp(monkeypatch, add_port, connect):
    add_port("only")
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    with pytest.raises(ConfigError, match="MC_FORCE_TCP"):
        connect("mooncake://127.0.0.1:1?protocol=rdma")


def test_a_bare_address_serves_tcp_on_a_host_without_rdma(add_port, source, connect):
    listener = Listener("127.0.0.1:0", source)
    assert connect(f"tcp://{listener.address}").exists([source.add("a", 1).id], WAIT_S) == [True]
    listener.close()


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("tcp://127.0.0.1", "HOST:PORT"),
        ("tcp://:1", "HOST:PORT"),
        ("tcp://127.0.0.1:1/pool", "HOST:PORT"),
        ("tcp://127.0.0.1:1?device=mlx5_0", "no options"),
        ("rdma://127.0.0.1:1?gid=3", "device, port, link"),
        ("mooncake://127.0.0.1", "HOST:PORT"),
        ("mooncake://?etcd=127.0.0.1", "HOST:PORT"),
        ("mooncake://127.0.0.1:1?etcd=127.0.0.1:2", "not both"),
        ("mooncake://127.0.0.1:1?protocol=efa", "protocol=tcp or protocol=rdma"),
        ("mooncake://127.0.0.1:1?device=mlx5_0", "only with protocol=rdma"),
        ("mooncake://127.0.0.1:1?replicas=0", "1 to 16"),
        ("mooncake://127.0.0.1:1?segment_size=512", "16MiB"),
        ("mooncake://127.0.0.1:1?segment_size=lots", "not a size"),
        ("mooncake://127.0.0.1:1?segment_size=1000TiB", "of memory"),
    ],
)
def test_a_url_that_cannot_work_is_refused(connect, url, advice):
    with pytest.raises(ConfigError, match=advice):
        connect(url)


@pytest.mark.parametrize(
    ("listen", "advice"),
    [("7700", "HOST:PORT"), ("udp://127.0.0.1:0", "tcp://"), ("127.0.0.1:0?port=1", "rdma://")],
)
def test_a_listen_setting_that_cannot_work_is_refused(source, listen, advice):
    with pytest.raises(ConfigError, match=advice):
        Listener(listen, source)


@pytest.mark.slow
def test_a_port_in_use_stops_the_pool_and_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(RuntimeError, match=f"cannot listen on {address}"):
            PoolProcess("--listen", address)
