import contextlib
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.config.toml_file import MAX_CONFIG_BYTES
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.prefix.entries import PointKind

GIB = 1 << 30
TOML = '# café\n\npool_size = "2GiB"\ngeometry = "k3.toml"\nstorage = ["lmcache+fs:///kv"]\n'
fuzz = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        *(("pool_size", text, 64 * GIB) for text in ("64GiB", " 64 gib ", "64g", "64Gi", 64 * GIB)),
        ("pool_size", "64 GB", 64 * 10**9),
        ("pool_size", "1.5t", 1536 * GIB),
        ("pool_size", "1,024\N{NO-BREAK SPACE}MiB", GIB),
        ("pool_size", 1e9, 10**9),
        *(("chunk_tokens", text, 1536) for text in (1536, 1536.0, "1536", "1,536", "1_536")),
        *(("lookup_timeout", text, 0.5) for text in (0.5, ".5", "0.5 s", "500ms")),
        ("gpu_copy", " DMA", "dma"),
        *(("autostart", text, False) for text in (False, "False", "no", 0)),
        ("resume_points", "End, branch", {PointKind.END, PointKind.BRANCH}),
        ("resume_points", ["end"], {PointKind.END}),
        *(("resume_points", text, set()) for text in ([], "none")),
        ("storage", "lmcache+fs:///kv", ("lmcache+fs:///kv",)),
        ("socket", "~/pool.sock", Path.home() / "pool.sock"),
        ("metrics", "[::1]:9400", "[::1]:9400"),
        ("pool_size", None, None),
    ],
)
def test_values_are_read_as_people_type_them(name, typed, value):
    assert getattr(Settings.parse({name: typed}), name) == value


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        *(("pool_size", text) for text in (64, "-1g", "1,5GiB", "0,500g", "lots", True, "", ".")),
        *(("chunk_tokens", text) for text in (0, -1536, "1.536", True, "2k", [256])),
        *(("pool_timeout", text) for text in (0, "nan", float("inf"), "2 days")),
        ("resume_points", "ends"),
        ("autostart", "maybe"),
        ("gpu_copy", "triton"),
        ("socket", "/tmp/" + "x" * 200),
        ("storage", ["/mnt/kv"]),
        ("storage", ["redis://host"]),
        *(("metrics", text) for text in (9400, "tcp://host:9400", "host:9400/metrics")),
        *product(("metrics", "listen"), ("[::1]x:7700", "a,b:7700", "me@host:7700", "host:77000")),
    ],
)
def test_a_wrong_value_is_refused_by_name(name, typed):
    with pytest.raises(ConfigError, match=f"^{name}: "):
        Settings.parse({name: typed})


def test_an_unknown_key_suggests_the_nearest():
    with pytest.raises(ConfigError, match="did you mean chunk_tokens"):
        Settings.parse({"chunk_size_tokens": 256})


def test_the_socket_comes_from_the_environment_unless_it_is_set(monkeypatch):
    monkeypatch.setenv("KVPLUG_SOCKET", "/run/a.sock")
    assert Settings.parse({}).socket == Path("/run/a.sock")
    assert Settings.parse({"socket": "/run/b.sock"}).socket == Path("/run/b.sock")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_is_read_however_it_was_saved_and_yields_to_flags(tmp_path, encoding, newline):
    (path := tmp_path / "kvplug.toml").write_text(TOML, encoding, newline=newline)
    from_file = Settings(
        pool_size=2 * GIB, geometry=tmp_path / "k3.toml", storage=("lmcache+fs:///kv",)
    )
    assert Settings.parse({"config": path}) == from_file
    assert Settings.parse({"config": path, "pool-size": "1g"}).pool_size == GIB


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b"#" * (MAX_CONFIG_BYTES + 1), "over the limit", id="huge"),
        (b"\n\npool_size = 64GiB", "line 3.*needs quotes"),
        ('pool_size =\N{NO-BREAK SPACE}"1g"'.encode(), "no-break space"),
        ("pool_size = \u201c1g\u201d".encode(), "left double quotation mark"),
        (b'```toml\npool_size = "1g"\n```', "Markdown fence"),
        (TOML.encode("cp1252"), "not UTF-8"),
        (b'config = "kvplug.toml"', "cannot name another"),
        pytest.param(b"storage = " + b"[" * 5000, "not valid TOML", id="deep"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(tmp_path, content, cause):
    (path := tmp_path / "kvplug.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=f"kvplug.toml.*{cause}"):
        Settings.parse({"config": path})


@pytest.mark.parametrize("secret", ["lmcache+redis://:hunter2@h", {"type": "x", "key": "hunter2"}])
@pytest.mark.parametrize("name", [*Settings.__struct_fields__, "store"])
def test_a_password_under_any_key_is_never_shown(name, secret):
    try:
        shown = repr(Settings.parse({name: secret}))
    except ConfigError as error:
        shown = str(error)
    assert "hunter2" not in shown


def test_the_example_file_is_valid():
    example = Path(__file__).parents[1] / "examples/kvplug.toml"
    assert Settings.parse({"config": example}).pool_size == 256 * GIB


names = st.sampled_from(Settings.__struct_fields__)
scalars = st.text("0123456789.,_ +-gibms:/~[]@\0", max_size=8) | st.text(max_size=8) | st.floats()
values = st.recursive(
    scalars | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(scalars, inner, max_size=2),
    max_leaves=3,
)


@fuzz
@given(st.dictionaries(names | scalars, values, max_size=2))
def test_any_mapping_gives_settings_or_one_printable_line(mapping):
    try:
        outcome = repr(Settings.parse(mapping))
    except ConfigError as error:
        outcome = str(error)
    assert outcome.isprintable()


@fuzz
@given(st.integers(0, len(TOML)), st.binary(max_size=4))
def test_a_damaged_file_gives_settings_or_a_config_error(tmp_path_factory, place, damage):
    path = tmp_path_factory.getbasetemp() / "damaged.toml"
    path.write_bytes(TOML.encode()[:place] + damage + TOML.encode()[place + 1 :])
    with contextlib.suppress(ConfigError):
        assert isinstance(Settings.parse({"config": path}), Settings)
