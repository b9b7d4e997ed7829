"""Every way of naming a model."""

import codecs
import json
import os
import shlex
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.model_configs import CONFIGS, UNBUNDLED
from tests.support.pools import KVPLUG
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models.catalog import MAX_JSON_BYTES, match_bundled
from vllm_kvplug.models.derive import derive
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.models.sizing import size_caches

K3_FLAGS = "--tp 8 --dcp 8 --kv-cache-dtype fp8"
K3_SIZES = [12_288, 1536, 2_654_208, 56_171_520]
LLAMA = CONFIGS["llama-3.1-8b"]
OWN = 'layers = "A"\n[attention]\nkv_heads = 2\nhead_dim = 64\n'
EXTRA = OWN + '[[extra]]\nname = "index"\nkind = "full"\nlayers = "X"\nrow_bytes = 8\n'
FP8_SCHEME = {"num_bits": 8, "type": "float", "dynamic": False}
MODELOPT = {
    "producer": {"name": "modelopt"},
    "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
}


def sizes(plan):
    return [plan[key] for key in ("tokens_per_block", "chunk_tokens", "chunk_bytes", "state_bytes")]


def served(plan):
    return shlex.split(plan["command"])[2]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_publishers_config_matches_its_bundled_one(name):
    assert match_bundled(derive(CONFIGS[name])) == name


def test_a_name_an_id_a_folder_a_config_and_a_geometry_file_give_one_plan(kvplug, save):
    config = save("it's a tune/config.json", CONFIGS["kimi-k3"])
    own = save("mine.TOML", kvplug.text("models kimi-k3"))
    models = ("KIMI-K3", "moonshotai/kimi-k3", config.parent, config, own)
    plans = [kvplug.json("plan", model, K3_FLAGS) for model in models]
    assert [sizes(plan) for plan in plans] == [K3_SIZES] * 5
    publisher, folder = "moonshotai/Kimi-K3", str(config.parent)
    assert list(map(served, plans)) == [publisher, publisher, folder, folder, publisher]
    assert f'"geometry":"{own}"' in plans[-1]["command"]


@pytest.mark.slow
def test_an_id_that_is_not_bundled_is_read_from_the_hub(tmp_path, pytestconfig):
    files = {
        "/org/tune/resolve/main/config.json": CONFIGS["kimi-k3"],
        "/org/tune/resolve/main/hf_quant_config.json": MODELOPT,
        "/org/plain/resolve/main/config.json": CONFIGS["kimi-k3"],
    }

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = json.dumps(files.get(self.path)).encode()
            self.send_response(200 if self.path in files else 404)
            if self.path.startswith("/org/plain/") and self.path not in files:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", f'"{len(body)}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(pytestconfig.rootpath),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        found, plain, absent = (
            subprocess.run(
                [*KVPLUG, "plan", name, "--tp=8", "--dcp=8", "--json"],
                env=env,
                cwd=tmp_path,
                capture_output=True,
                text=True,
            )
            for name in ("org/tune", "org/plain", "org/absent")
        )
        hub.shutdown()
    plan = json.loads(found.stdout)
    assert (sizes(plan), served(plan)) == (K3_SIZES, "org/tune")
    assert json.loads(plain.stdout)["kv_cache_dtype"] == "auto"
    assert absent.returncode == 2
    assert absent.stderr.startswith("kvplug: cannot get the config.json of org/absent")


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-16"),
        lambda text: text.replace("= 96", '= "96"').replace(": 96", ": 96.0"),
        lambda text: text.replace(": 96", ': "96"'),
    ],
)
def test_files_are_read_as_people_save_them(kvplug, save, encode):
    texts = {
        "config.json": json.dumps(CONFIGS["kimi-k3"], indent=2),
        "mine.toml": kvplug.text("models kimi-k3"),
    }
    for name, text in texts.items():
        assert sizes(kvplug.json("plan", save(name, encode(text)), K3_FLAGS)) == K3_SIZES


@pytest.mark.parametrize(
    ("inside", "beside", "dtype"),
    [
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": FP8_SCHEME}, None, "fp8"),
        ({"quant_method": "modelopt", "kv_cache_scheme": FP8_SCHEME}, None, "fp8"),
        (None, MODELOPT, "fp8"),
        ({"quant_method": "fp8"}, MODELOPT, "auto"),
        (None, MODELOPT | {"producer": {}}, "auto"),
        (None, MODELOPT | {"quantization": {"kv_cache_quant_algo": None}}, "auto"),
        (None, MODELOPT | {"quantization": {"kv_cache_quant_algo": "INT8"}}, "auto"),
    ],
)
def test_a_quantized_checkpoint_decides_the_kv_dtype(kvplug, save, inside, beside, dtype):
    config = CONFIGS["nemotron-3-nano-30b"] | {"quantization_config": inside}
    folder = save("model/config.json", config).parent
    if beside:
        save("model/hf_quant_config.json", beside)
    for model in (folder, folder / "config.json"):
        plan = kvplug.json("plan", model)
        assert plan["kv_cache_dtype"] == dtype
        assert plan["tokens_per_block"] == {"auto": 2096, "fp8": 4176}[dtype]
    assert kvplug.json("plan", folder, "--kv-cache-dtype bfloat16")["tokens_per_block"] == 2096


def test_a_damaged_hf_quant_config_is_named(kvplug, save):
    save("model/config.json", LLAMA)
    save("model/hf_quant_config.json", "{")
    assert "hf_quant_config.json' is not valid JSON" in kvplug.refusal("plan model")


def test_a_config_on_its_own_names_no_checkpoint(kvplug, save):
    """Mixtral has the caches of Llama-3.1-8B."""
    assert served(kvplug.json("plan", save("a.json", LLAMA | {"model_type": "mixtral"}))) == "MODEL"


def test_a_model_with_no_attention_has_only_states(kvplug, save):
    state = kvplug.text("models falcon-h1-7b").split("[state]")[1]
    path = save("mamba.toml", f'layers = "SS"\n[state]{state}')
    state_bytes = 2 * 2 * (24 * 128 * 256 + 3 * (24 * 128 + 2 * 256))
    assert sizes(kvplug.json("plan", path))[2:] == [0, state_bytes]
    assert f"{state_bytes:,}" in kvplug.text("plan", path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "config.json",
            LLAMA | {"model_type": "novel", "ssm_size": 16},
            "its 'ssm_size' is not that of plain",
        ),
        ("config.json", LLAMA | {"num_hidden_layers": None}, "no num_hidden_layers"),
        ("config.json", LLAMA | {"num_hidden_layers": 10**12}, "more than 1,024 layers"),
        ("config.json", LLAMA | {"layer_types": ["chunked_attention"]}, "'chunked_attention'"),
        ("config.json", LLAMA | {"num_key_value_heads": 2.5}, "num_key_value_heads is 2.5"),
        ("config.json", "[]", "no JSON object"),
        ("config.json", "", "not valid JSON"),
        pytest.param("config.json", "[" * 100_000, "not valid JSON", id="deep"),
        pytest.param("config.json", bytes(MAX_JSON_BYTES + 1), "limit of 16 MiB", id="huge"),
        ("mine.txt", OWN, "ends in .toml"),
        ("mine.toml", OWN.replace("kv_heads", "kv_head"), "did you mean kv_heads?"),
        ("mine.toml", OWN.replace('"A"', '"AS"'), "needs the table [state]"),
        ("mine.toml", OWN.replace('"A"', '"AX"'), "a letter for each layer"),
        ("mine.toml", OWN.replace("64", "0"), "attention.head_dim"),
        ("mine.toml", OWN + '[state]\nfamily = "KDA"', "use one of gdn, kda, mamba2"),
        ("mine.toml", EXTRA.replace('"X"', '"X-"'), "for each of the model's 1 layers"),
        ("mine.toml", EXTRA.replace('"full"', '"Full"'), "use one of full, window, replayed"),
        ("mine.toml", EXTRA.replace('"index"', '"attention"'), "a `name` of its own"),
        ("hf_quant_config.json", MODELOPT, "has no model_type"),
        ("mine.toml", "chunk_tokens = 0\n" + OWN, "chunk_tokens=256 works"),
    ],
)
def test_a_file_that_gives_no_geometry_says_why(kvplug, save, name, content, cause):
    assert cause in kvplug.refusal("plan", save(name, content))


def test_a_wrong_path_is_not_taken_for_an_id(kvplug, save, tmp_path):
    save("folder/weights", "")
    assert "cannot read" in kvplug.refusal("plan folder")
    for name in ("folder/absent", "absent/config.json", "absent.toml"):
        assert "is not a file" in kvplug.refusal("plan", name)


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("AM*1 ", max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.just("kda_layers"), inner, max_size=2)
    ),
    max_leaves=3,
)


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([*CONFIGS.values(), *UNBUNDLED.values()]), st.data())
def test_a_damaged_config_is_sized_or_refused(whole, data):
    config = whole.get("text_config", whole)
    keys = [*config, "layer_types", "quantization_config", "text_config"]
    model = derive(config | {data.draw(st.sampled_from(keys)): data.draw(JUNK)})
    try:
        caches = size_caches(model, EngineFlags())
    except ConfigError:
        return
    assert all(cache.layers * cache.layer_bytes * cache.group.tokens_per_block for cache in caches)


@pytest.mark.slow
def test_a_users_text_is_shown_in_an_ascii_locale(save, pytestconfig):
    path = save("mine.toml", EXTRA.replace("index", "índice"))
    env = {"PYTHONIOENCODING": "ascii", "PYTHONPATH": str(pytestconfig.rootpath)}
    assert b"\\xedndice" in subprocess.check_output([*KVPLUG, "plan", path], env=env)
