"""Runs the GPU's own Triton decode kernels in Triton's interpreter, against plain torch.

Run it as a module, with TRITON_INTERPRET=1. It prints, by kernel, each reading of the cache under
which torch computes what the kernel does. The states are square, so no shape gives the order away.
"""

import json
from importlib import import_module
from types import SimpleNamespace

import torch
import triton.language as tl
from torch.nn.functional import normalize, softplus

from tests.support.triton_writers import KIMI_OPS, resolve

HEADS, DIM, SLOT = 2, 32, 1
GDN_KERNELS = "vllm.third_party.flash_linear_attention.ops.fused_recurrent"
KDA_KERNELS = f"{KIMI_OPS}.third_party.kda.fused_recurrent"


def interpretable(module_name):
    """The interpreter swaps `tl`'s functions at each launch, and misses the modules' aliases."""
    module = import_module(module_name)
    module.exp, module.log = lambda x: tl.exp(x), lambda x: tl.log(x)
    return module


def gdn(qkv, states):
    """One decode step in place. It returns the logarithm of the decay, and the update's rate."""
    kernel = interpretable(GDN_KERNELS).fused_recurrent_gated_delta_rule_packed_decode
    gate, rate, zeros = torch.randn(1, HEADS), torch.randn(1, HEADS), torch.zeros(HEADS)
    out = torch.empty(1, 1, HEADS, DIM)
    kernel(qkv, gate, rate, zeros, zeros, 1.0, states, out, torch.tensor([SLOT]), True)
    return -softplus(gate).view(HEADS, 1, 1), rate.sigmoid().view(HEADS, 1, 1)


def kda(qkv, states):
    """As `gdn`, with a decay for each dimension of the keys."""
    kernel = interpretable(KDA_KERNELS).fused_recurrent_kda_packed_decode
    gate, rate = torch.randn(1, 1, HEADS, DIM), torch.randn(1, 1, HEADS)
    biases = torch.zeros(HEADS), torch.zeros(HEADS * DIM)
    kernel(qkv, gate, rate, *biases, None, states, torch.tensor([SLOT]))
    return -softplus(gate).view(HEADS, 1, DIM), rate.sigmoid().view(HEADS, 1, 1)


def state_orders(step):
    qkv, before = torch.randn(1, 3 * HEADS * DIM), torch.randn(2, HEADS, DIM, DIM)
    after = before.clone()
    log_decay, rate = step(qkv, after)
    _, key, value = qkv.view(3, HEADS, DIM, 1)
    key = normalize(key, dim=1)

    def delta_rule(state):
        state = state * log_decay.exp()
        return state + rate * (value - state @ key) @ key.mT

    expected = {"v, k": delta_rule(before[SLOT]), "k, v": delta_rule(before[SLOT].mT).mT}
    return _matching(expected, after[SLOT])


def mla_orders(latent=64, rope=32, rows=16):
    """By `TritonMLABackend`'s own implementation."""
    impl_class = resolve("vllm.v1.attention.backends.mla.triton_mla:TritonMLAImpl")
    impl = impl_class.__new__(impl_class)
    vars(impl).update(kv_lora_rank=latent, scale=0.1, _sm_count=1, decode_sliding_window=None)
    query, cache = torch.randn(1, HEADS, latent + rope), torch.randn(1, rows, latent + rope)
    decode = SimpleNamespace(
        block_table=torch.zeros(1, 1, dtype=torch.int32), seq_lens=torch.tensor([rows])
    )
    step = SimpleNamespace(decode=decode, max_seq_len=rows, causal=True)
    parts = query.split([latent, rope], dim=-1)
    out, _ = impl.forward_mqa(parts, cache, step, SimpleNamespace(_k_scale=torch.ones(())))

    def attend(latents, ropes):
        scores = parts[0] @ latents.mT + parts[1] @ ropes.mT
        return (scores * impl.scale).softmax(-1) @ latents

    expected = {
        "latent, rope": attend(*cache.split([latent, rope], dim=-1)),
        "rope, latent": attend(*reversed(cache.split([rope, latent], dim=-1))),
    }
    return _matching(expected, out)


def _matching(expected, found):
    return [name for name, each in expected.items() if torch.allclose(each, found, atol=1e-3)]


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps({"gdn": state_orders(gdn), "kda": state_orders(kda), "mla": mla_orders()}))
