"""The `torch_native` backend writes window layers at translated slots: make it read there too."""

from sglang.srt.layers.attention.torch_native_backend import IdSpaceKind, TorchNativeAttnBackend


def apply():
    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        setattr(TorchNativeAttnBackend, name, _translating(getattr(TorchNativeAttnBackend, name)))


def _translating(attend):
    def translate_and_attend(self, query, output, keys, values, table, *args, **kwargs):
        if self.use_sliding_window_kv_pool and kwargs.get("sliding_window_size") is not None:
            slots = self.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, table.long().flatten())
            table = slots.view(table.shape)
        return attend(self, query, output, keys, values, table, *args, **kwargs)

    return translate_and_attend
