"""`kvplug flags`, through a real shell's unquoted `$(...)`."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.support.pools import KVPLUG
from vllm_kvplug.config.settings import Settings

PRINT_WORDS = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
AWKWARD = """my  'kv' "files" *?[a-z] +(x) $HOME `id` \\ {a,b} ; é 缓存"""


def kvplug_flags(*arguments):
    return subprocess.run([*KVPLUG, "flags", *arguments], capture_output=True, text=True)


def words_in(shell, *arguments, folder=None):
    """What an engine is started with."""
    line = f"{shlex.join(PRINT_WORDS)} $({shlex.join([*KVPLUG, 'flags', *arguments])})"
    return json.loads(subprocess.check_output([*shell.split(), "-c", line], cwd=folder))


def settings_in(words):
    (config,) = (json.loads(word) for word in words if word.startswith("{"))
    (settings,) = (value for name, value in config.items() if name.endswith("extra_config"))
    return Settings.parse(settings)


def test_vllms_flags_name_the_connector():
    flag, config = words_in("sh", "vllm")
    assert flag == "--kv-transfer-config"
    assert json.loads(config) == {"kv_connector": "KVPlugConnector", "kv_role": "kv_both"}


@pytest.mark.parametrize(
    ("engine", "shell"), [("sglang", "bash -O extglob -O failglob"), ("vllm", "sh")]
)
def test_settings_reach_the_engine_as_typed_from_any_folder(tmp_path, engine, shell):
    (tmp_path / AWKWARD).write_text("lookup_timeout = 7")
    tier = "lmcache+fs:///mnt/my kv"
    options = ["--config", AWKWARD, "--storage", tier, "--pool-size", "1.5 GiB"]
    options += ["--chunk-tokens", "1,536", "--resume-points", "end, branch"]
    assert settings_in(words_in(shell, engine, *options, folder=tmp_path)) == Settings(
        pool_size=3 << 29,
        chunk_tokens=1536,
        resume_points={"end", "branch"},
        storage=(tier,),
        lookup_timeout=7,
    )


def test_several_tiers_keep_their_order_and_json_gives_the_same_words():
    tiers = "lmcache+fs:///mnt/b", "lmcache+fs:///mnt/a"
    arguments = "sglang", "--storage", tiers[0], "--storage", tiers[1]
    words = words_in("bash", *arguments)
    assert settings_in(words).storage == tiers
    assert json.loads(kvplug_flags(*arguments, "--json").stdout) == {"flags": words}


def test_only_an_sglang_decode_server_is_given_a_radix_cache():
    plain, mode = words_in("sh", "sglang"), "--disaggregation-mode"
    assert words_in("sh", "sglang", mode, "prefill") == [*plain, mode, "prefill"]
    radix = "--disaggregation-decode-enable-radix-cache"
    assert words_in("sh", "sglang", mode, "decode") == [*plain, mode, "decode", radix]
    assert "only for SGLang" in kvplug_flags("vllm", mode, "decode").stderr


def test_a_wrong_setting_is_named():
    ended = kvplug_flags("sglang", "--pool-size", "lots")
    assert ended.returncode == 2
    assert "pool_size" in ended.stderr
    assert not ended.stdout
