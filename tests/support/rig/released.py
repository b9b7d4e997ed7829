"""Deployments that the first release cached in whole blocks, and one request's records."""

from xxhash import xxh3_128_hexdigest

from tests.support.rig.families import FAMILIES

PROMPT_TOKENS = 2_300
DEPLOYMENTS = {
    "deepseek-v3.2": FAMILIES["deepseek-v3.2"],
    "deepseek-v3.2 under DCP": FAMILIES["deepseek-v3.2"].but(tp=8, dcp=8, blocks=24),
    "deepseek-v4": FAMILIES["deepseek-v4"],
    "kimi-k3.1": FAMILIES["kimi-k3.1"],
    "kimi-k3.1 under DCP": FAMILIES["kimi-k3.1"].but(tp=2, dcp=2),
    "llama-4 as full attention": FAMILIES["llama-4"].but(disable_hybrid_kv_cache_manager=True),
    "gemma with images": FAMILIES["gemma with images"].but(layout="LBHNC"),
    "inline scales": FAMILIES["inline scales"],
}


def records(folder):
    """By the start of each record's name, the start of a hash of its payload."""
    payloads = {path.name[20:32]: path.read_bytes()[512:] for path in folder.glob("kvplug/*.data")}
    return {name: xxh3_128_hexdigest(payload)[:8] for name, payload in payloads.items() if payload}
