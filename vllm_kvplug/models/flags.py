"""The engine's flags that decide its cache, and the values that a model allows."""

from dataclasses import dataclass

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.models.shape import Model

_STATE_DTYPES = ("auto", "bfloat16", "float16", "float32")


@dataclass(frozen=True, slots=True)
class EngineFlags:
    tp: int = 1
    dcp: int = 1
    pp: int = 1
    kv_cache_dtype: str = "auto"
    block_size: int | None = None
    speculative_tokens: int = 0
    mamba_ssm_cache_dtype: str = "auto"

    def check(self, model: Model) -> None:
        """Refuse what vLLM would refuse for `model`."""
        self.check_ranges()
        self._check_parallelism(model)
        is_kda = model.state and model.state.family == "kda"
        dtypes = [each for each in _STATE_DTYPES if not (is_kda and each == "float16")]
        if model.state and self.mamba_ssm_cache_dtype not in dtypes:
            raise GeometryError(
                f"a {model.state.family} state has no mamba-ssm-cache-dtype "
                f"{self.mamba_ssm_cache_dtype!r:.40}; use one of {', '.join(dtypes)}"
            )

    def check_ranges(self) -> None:
        sizes = {"tp": self.tp, "dcp": self.dcp, "pp": self.pp, "block-size": self.block_size}
        for name, value in sizes.items():
            if value is not None and not 1 <= value <= 1 << 24:
                raise GeometryError(f"{name} is {value}; it must be between 1 and {1 << 24:,}")
        if not 0 <= self.speculative_tokens <= 1 << 10:
            raise GeometryError(f"speculative tokens must be between 0 and {1 << 10:,}")

    def _check_parallelism(self, model: Model) -> None:
        tp, dcp, pp = self.tp, self.dcp, self.pp
        if pp > len(model.pattern):
            raise GeometryError(f"PP {pp} is more than the model's {len(model.pattern)} layers")
        if not _tp_fits(model, tp):
            fitting = ", ".join(str(n) for n in range(1, 129) if _tp_fits(model, n))
            raise GeometryError(f"TP {tp} does not divide the model's heads; use {fitting}")
        if tp % dcp:
            raise GeometryError(f"DCP {dcp} does not divide TP {tp}, whose ranks it reuses")
        windows = any(each.kind in ("window", "replayed") for each in model.extra)
        if dcp > 1 and (model.window or model.local or windows):
            raise GeometryError(
                "vLLM has no DCP for sliding windows or local attention; use a DCP of 1"
            )
        if dcp > 1 and model.attention and tp % (dcp * model.attention.kv_heads):
            kv_heads = model.attention.kv_heads
            raise GeometryError(
                f"DCP {dcp} over {kv_heads} KV heads needs a TP of at least {dcp * kv_heads}; "
                f"at TP {tp}, a DCP of {max(tp // kv_heads, 1)} works"
            )


def _tp_fits(model: Model, tp: int) -> bool:
    divided = [model.query_heads] if model.query_heads else []
    if state := model.state:
        copies_one_group = state.family == "mamba2" and state.groups == 1
        divided += [state.heads] if copies_one_group else [state.heads, state.groups]
    divided_or_repeated = [t.kv_heads for t in (model.attention, model.window, model.local) if t]
    return all(heads % tp == 0 for heads in divided) and all(
        heads % tp == 0 or tp % heads == 0 for heads in divided_or_repeated
    )
