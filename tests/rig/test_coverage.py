"""A copy of a block has every byte that the layer's kernels can write in it.

The tensors come from vLLM's own planner and allocator, and are bound as its model runner does.
"""

import itertools
import math
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import pytest
import torch

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.projection.regions import Region, Span
from vllm_kvplug.shm.memory import create_memory
from vllm_kvplug.shm.slots import Extent
from vllm_kvplug.transfer.block_records import BlockRecords, resolve
from vllm_kvplug.transfer.copier import Copy
from vllm_kvplug.transfer.select import copier_for

CPU = torch.device("cpu")
BLOCKS, SOURCE, TARGET = 4, 1, 2
LAYERS = ("first", "second", "third")
LAYOUTS = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
LISTED, IN_BLOCKS, UNLISTED = "FlashMLABackend", "DeepseekV4FlashMLABackend", "OtherBackend"


@dataclass(frozen=True)
class Spec:
    kind: str
    block: int
    fields: dict = field(default_factory=dict)


def attention(heads, **fields):
    shape = {"num_kv_heads": heads, "head_size": 8, "dtype": torch.bfloat16}
    return Spec("attention", 32, shape | fields)


def deepseek_v4(block, tokens_per_state=128, alignment=576):
    fields = {"num_kv_heads": 1, "head_size": 512, "dtype": torch.uint8, "state_content_bytes": 584}
    return Spec(
        "mla", block, fields | {"tokens_per_state": tokens_per_state, "alignment": alignment}
    )


STATE_FIELDS = {"shapes": ((3, 8), (4, 8)), "dtypes": (torch.bfloat16, torch.float32)}
SPECS = {
    "one head": attention(1),
    "three heads": attention(3),
    "padded heads": attention(3, page_size_padded=4096),
    "C128 at 256": deepseek_v4(256),
    "C128 at 512": deepseek_v4(512),
    "C128 at 1024": deepseek_v4(1024),
    "C128 unpadded": deepseek_v4(512, alignment=None),
    "C4 at 32": deepseek_v4(32, tokens_per_state=4),
    "self-addressed": Spec("self-addressed", 8, deepseek_v4(8, tokens_per_state=1).fields),
    "state": Spec("state", 32, STATE_FIELDS),
    "padded state": Spec("state", 32, STATE_FIELDS | {"page_size_padded": 512}),
}


class Cache:
    """Three layers in one group. Raises `ValueError` or `AssertionError` where vLLM would."""

    def __init__(self, spec, layout, split=1, backend=IN_BLOCKS):
        from tests.support.rig import configs  # noqa: F401  It sets vLLM's environment.

        # isort: split
        from vllm.v1.kv_cache_layout import KVCacheLayout
        from vllm.v1.worker import utils

        layout = KVCacheLayout[layout]
        self.spec, self.plan = _plan(spec, layout, split)
        kernel_block = spec.block // split
        # The runner splits a group's pages if they are adjacent, and else each layer's own view.
        packed = layout.is_block_outermost
        self.views = utils.allocate_kv_cache(
            self.plan, CPU, layout, [spec.block if packed else kernel_block]
        )
        backend = type(backend, (), {"get_name": staticmethod(lambda: "name")})
        group = utils.AttentionGroup(backend, list(LAYERS), self.spec, 0)
        group.kernel_block_size = kernel_block if packed and split > 1 else None
        self.modules = {
            name: SimpleNamespace(kv_cache=bound.squeeze(1), get_attn_backend=lambda: backend)
            for name, bound in utils.map_kv_caches_to_kernel_blocks(self.views, [group]).items()
        }
        if spec.kind == "state":
            _bind_states(self.modules, self.views, self.spec)
        self._split, self._stride = split, group.kernel_block_stride or split
        self.memory = torch.empty(0, dtype=torch.uint8).set_(self.views["first"].untyped_storage())

    def as_kernels_see(self, block):
        pages = slice(block * self._stride, block * self._stride + self._split)
        bound = [module.kv_cache for module in self.modules.values()]
        tensors = itertools.chain(*(x if isinstance(x, tuple) else [x] for x in bound))
        return [tensor[pages].view(torch.uint8) for tensor in tensors]

    def holding(self):
        from vllm_kvplug.engines.vllm.compat import read_groups
        from vllm_kvplug.engines.vllm.ranks import read_shards

        config = SimpleNamespace(
            compilation_config=SimpleNamespace(static_forward_context=self.modules),
            parallel_config=SimpleNamespace(
                rank=0, tensor_parallel_size=1, decode_context_parallel_size=1
            ),
            cache_config=SimpleNamespace(cache_dtype="auto"),
            model_config=SimpleNamespace(hf_text_config=SimpleNamespace(to_dict=dict)),
            speculative_config=None,
        )
        (holding,) = read_shards(config, read_groups(self.plan), self.views)
        return holding


def _bind_states(modules, views, spec):
    from vllm.model_executor.layers.mamba.abstract import MambaBase

    for name, module in modules.items():
        module.get_state_shape, module.get_state_dtype = lambda: spec.shapes, lambda: spec.dtypes
        module.state_alignment = 1
        MambaBase.bind_kv_cache(module, views[name])


def _plan(spec, layout, split):
    from vllm.v1 import kv_cache_interface as specs
    from vllm.v1.core import single_type_kv_cache_manager as managers

    class SelfAddressed(specs.MLAAttentionSpec):
        uses_slot_mapping = False

    made = {
        "attention": getattr(specs, "FullAttentionSpec", specs.AttentionSpec),
        "mla": specs.MLAAttentionSpec,
        "self-addressed": SelfAddressed,
        "state": specs.MambaSpec,
    }[spec.kind](block_size=spec.block, **spec.fields)
    # As a backend with smaller kernel blocks asks, so that packed blocks can be cut into them.
    if split > 1 and layout.is_block_outermost:
        stride_bytes = math.lcm(made.page_size_bytes, made.unpadded_page_size_bytes)
        made = replace(made, block_stride_alignment=stride_bytes)
    config = SimpleNamespace(
        attention_config=SimpleNamespace(hisparse_config=None),
        cache_config=SimpleNamespace(
            get_resolved_kv_cache_layout=lambda: layout,
            num_gpu_blocks_override=BLOCKS,
            prefix_cache_retention_interval=None,
        ),
    )
    if hasattr(specs, "KVCacheLayerConfig"):
        from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups

        manager = managers.MambaManager if spec.kind == "state" else managers.FullAttentionManager
        group = specs.KVCacheGroup.from_layers(dict.fromkeys(LAYERS, manager.layer_config(made)))
    else:
        from vllm.v1.core.kv_cache_utils import get_kv_cache_config_from_groups

        group = specs.KVCacheGroupSpec(list(LAYERS), made)
    return made, get_kv_cache_config_from_groups(config, [group], BLOCKS)


def copy_block(pages, by_token):
    """From SOURCE to TARGET, by way of a slot. Records of whole blocks have two forms."""
    layout, copier = pages.layout, copier_for(CPU)
    count, rows = layout.pages // BLOCKS, layout.rows_per_page
    memory = create_memory(1 << 20)

    def copy(block):
        spans = tuple(Span(block * count + page, 0, page * rows, rows) for page in range(count))
        extent = Extent(0, count * rows * layout.row_bytes)
        whole = Copy(pages, Region(spans, count * rows), (extent,))
        if by_token and isinstance(pages, BlockRecords):
            return list(pages.in_sections(whole))
        return resolve([whole])[0]

    copier.store(memory, copy(SOURCE))
    copier.load(memory, copy(TARGET))


@pytest.mark.parametrize("name", SPECS)
def test_a_copy_has_all_that_kernels_see_of_a_block_and_changes_nothing_else(name):
    spec, tried = SPECS[name], set()
    rows = 1 if spec.kind == "state" else spec.block // spec.fields.get("tokens_per_state", 1)
    splits = [split for split in (1, 2, 4) if split <= rows]
    for case in itertools.product(LAYOUTS, splits, (LISTED, IN_BLOCKS, UNLISTED)):
        try:
            cache = Cache(spec, *case)
        except (ValueError, AssertionError):
            continue
        tried.add(case[:2])
        before = torch.randint(256, cache.memory.shape, generator=torch.Generator().manual_seed(0))
        cache.memory.copy_(before)
        for target, source in zip(*map(cache.as_kernels_see, (TARGET, SOURCE)), strict=True):
            target.copy_(source)
        expected = cache.memory.clone()
        pages = cache.holding()[1]
        for by_token in (False, True):
            cache.memory.copy_(before)
            copy_block(pages, by_token)
            assert torch.equal(cache.memory, expected), case
    assert tried >= set(itertools.product(("LBHNC", "LBNHC", "BLHNC", "BLNHC"), [1]))
    assert ("BLHNC", 2) in tried or spec.fields.get("tokens_per_state", 1) == 1


@pytest.mark.parametrize("name", ["one head", "three heads", "padded heads"])
def test_the_cpu_backends_transposed_keys_are_covered(name, monkeypatch):
    cache = Cache(SPECS[name], "LBHNC", backend="CPUAttentionBackend")
    monkeypatch.setattr("vllm_kvplug.engines.vllm.splitting.probe", lambda *_: True)
    assert "transposed-keys" in cache.holding()[0].label


def test_a_label_changes_only_where_kernel_pages_have_moved():
    """vLLM 0.32 leaves a page's padding at its end, and 0.35 spreads it between kernel pages."""
    first_release = "blocks(token-major/1); format 145be1e43ac8958b36b631d26b4481e4"
    for name, split in itertools.product(("C128 at 512", "C128 unpadded"), (1, 2)):
        cache = Cache(SPECS[name], "BLHNC", split)
        in_place = cache.as_kernels_see(0)[0].is_contiguous()
        assert cache.holding()[0].label.endswith(first_release) == in_place


@pytest.mark.parametrize(
    "bind",
    [
        lambda view: view.as_strided((BLOCKS, 1728), (view.stride(0), 1)),
        lambda view: (view, view.as_strided((BLOCKS, 8), (view.stride(0), 1), 1168)),
        lambda view: view.as_strided(view.shape, (view.stride(0) - 8, *view.stride()[1:])),
        lambda view: view.clone(),
        lambda view: torch.tensor([]),
    ],
    ids=["wider rows", "scales in the padding", "another stride", "other memory", "no view"],
)
def test_a_layer_that_may_write_what_no_copy_covers_is_refused(bind):
    cache = Cache(SPECS["C128 at 256"], "BLHNC")
    cache.modules["first"].kv_cache = bind(cache.views["first"])
    with pytest.raises(GeometryError, match="layer first"):
        cache.holding()
