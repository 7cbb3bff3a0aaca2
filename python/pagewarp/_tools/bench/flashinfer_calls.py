"""Calls to FlashInfer's kernels for paged caches, as of its version 0.6.18."""

from functools import cached_property, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pagewarp._tools.bench.batch import Batch, Forward, Layer, Variant

WORKSPACE_BYTES = 2 << 30
XQA_WORKSPACE_BYTES = 128 << 20
XQA_PAGES = 16, 32, 64, 128
MOST_DECODED_TOKENS = 8
BACKENDS = "fa2", "fa3"
# Its planner does not split a long sequence in a large batch unless it is told to.
SPLIT_KEYS = {"1k": 1024, "2k": 2048}
SCALAR_GROUPS = 1, 4, 8  # Its decoder without tensor cores is tried for these, at width 128.


def variants(flashinfer: ModuleType, batch: Batch) -> dict[str, Variant]:
    load, calls = batch.load, _Calls(flashinfer, batch)
    found: dict[str, Variant] = {}
    if load.latent and load.kv_heads == 1 and not load.window:
        found = {backend: partial(calls.latent, backend) for backend in BACKENDS}
    elif load.page and load.dim == load.value_dim:
        found = {backend: partial(calls.prefill, backend) for backend in BACKENDS}
        if not load.window and not load.fp8:
            found["batch"] = calls.holistic
        if load.causal and min(batch.queries) == load.max_queries <= MOST_DECODED_TOKENS:
            found |= _decoders(calls, batch)
        if load.max_queries == 1 and load.page in XQA_PAGES:
            found["xqa"] = calls.xqa
        if load.max_queries == 1 and load.shared:
            found["cascade-fa2"] = calls.cascade
    return {f"flashinfer/{name}": variant for name, variant in found.items()}


def _decoders(calls: "_Calls", batch: Batch) -> dict[str, Variant]:
    load = batch.load
    found: dict[str, Variant] = {"decode": calls.decode}
    if not load.uniform:
        for name, keys in SPLIT_KEYS.items():
            found[f"decode-split{name}"] = partial(calls.decode, fixed_split_size=load.pages(keys))
    is_plain = load.max_queries == 1 and load.dim == 128 and not load.fp8
    if is_plain and load.heads // load.kv_heads in SCALAR_GROUPS:
        found["decode-no-tc"] = partial(calls.decode, tensor_cores=False)
    return found


class _Calls:
    def __init__(self, flashinfer: ModuleType, batch: Batch) -> None:
        self._library = flashinfer
        self._batch = batch
        self._load = batch.load

    def prefill(self, backend: str, layer: Layer) -> Forward:
        # Only the fa3 back end takes FP8 queries.
        q = layer.q if backend == "fa3" else layer.q.to(self._load.out_dtype)
        pages = self._pages(layer, 0, self._batch.keys)
        offsets = self._batch.query_offsets
        wrapper = self._prefiller(backend, offsets, pages, q.dtype, causal=self._load.causal)
        return partial(wrapper.run, q, (layer.k, layer.v), out=self._output())

    def holistic(self, layer: Layer) -> Forward:
        """Its persistent kernel for any mix of prefill and decode."""
        load, batch, out = self._load, self._batch, self._output()
        page_offsets, pages, _ = self._pages(layer, 0, batch.keys)
        wrapper = self._library.BatchAttention()
        wrapper.float_workspace_buffer = self._workspace  # Its own is too small for 32 KV heads.
        wrapper.plan(
            batch.query_offsets, page_offsets, pages, batch.lengths, load.heads, load.kv_heads,
            load.dim, load.value_dim, load.page, load.causal, q_data_type=load.dtype,
            kv_data_type=load.dtype,
        )  # fmt: skip
        return lambda: wrapper.run(layer.q, (layer.k, layer.v), out=out)[0]

    def decode(self, layer: Layer, **options: Any) -> Forward:
        wrapper = self._decoder(self._pages(layer, 0, self._batch.keys), **options)
        q = layer.q.to(self._load.out_dtype)
        return partial(wrapper.run, q, (layer.k, layer.v), out=self._output())

    def xqa(self, layer: Layer) -> Forward:
        load = self._load
        return partial(
            self._library.decode.xqa_batch_decode_with_kv_cache,
            layer.q.to(load.out_dtype),
            (layer.k, layer.v),
            self._semaphores,
            layer.table,
            self._batch.lengths,
            load.max_keys,
            load.dim**-0.5,
            window_left=load.window - 1,
        )

    def cascade(self, layer: Layer) -> Forward:
        """One call for the shared prefix and one for the rest, and a merge."""
        load, batch = self._load, self._batch
        q, cache = layer.q.to(load.out_dtype), (layer.k, layer.v)
        own_keys = [keys - load.shared for keys in batch.keys]
        own = self._decoder(self._pages(layer, load.shared, own_keys))
        prefix = self._pages(layer, 0, [load.shared])
        shared = self._prefiller("fa2", batch.offsets([len(q)]), prefix, q.dtype, causal=False)
        out, other = self._output(), self._output()

        def call() -> Tensor:
            self._library.merge_state_in_place(
                *own.run(q, cache, out=out, return_lse=True),
                *shared.run(q, cache, out=other, return_lse=True),
            )
            return out

        return call

    def latent(self, backend: str, layer: Layer) -> Forward:
        load, batch = self._load, self._batch
        widths = [load.value_dim, load.dim - load.value_dim]
        page_offsets, pages, _ = self._pages(layer, 0, batch.keys)
        extents = batch.query_offsets, page_offsets, pages, batch.lengths
        options = load.page, load.causal, load.dim**-0.5, load.dtype, load.dtype
        wrapper = self._library.BatchMLAPagedAttentionWrapper(self._workspace, backend=backend)
        wrapper.plan(*extents, load.heads, *widths, *options)
        parts = *layer.q.split(widths, -1), *layer.k[:, :, 0].split(widths, -1)
        return partial(wrapper.run, *parts, out=self._output())

    @cached_property
    def _workspace(self) -> Tensor:
        return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=self._batch.device)

    @cached_property
    def _semaphores(self) -> Tensor:
        return torch.zeros(XQA_WORKSPACE_BYTES, dtype=torch.uint8, device=self._batch.device)

    def _output(self) -> Tensor:
        shape = self._load.total_queries, self._load.heads, self._load.value_dim
        return torch.empty(shape, dtype=self._load.out_dtype, device=self._batch.device)

    def _pages(self, layer: Layer, skipped: int, keys: list[int]) -> tuple[Tensor, ...]:
        """FlashInfer's form of a table: offsets, page ids, and the keys on each last page."""
        assert layer.table is not None
        batch, page = self._batch, self._load.page
        in_use = batch.in_use(keys)
        table = layer.table[: len(keys), skipped // page :][:, : in_use.shape[1]]
        on_last = batch.integers((count - 1) % page + 1 for count in keys)
        return batch.offsets(map(self._load.pages, keys)), table[in_use], on_last

    def _decoder(self, pages: tuple[Tensor, ...], tensor_cores: bool = True, **options: Any) -> Any:
        kind, load = self._library.BatchDecodeWithPagedKVCacheWrapper, self._load
        wrapper = kind(self._workspace, use_tensor_cores=tensor_cores)
        self._plan(wrapper, pages, load.out_dtype, q_len_per_req=load.max_queries, **options)
        return wrapper

    def _prefiller(
        self,
        backend: str,
        offsets: Tensor,
        pages: tuple[Tensor, ...],
        q_dtype: torch.dtype,
        causal: bool,
    ) -> Any:
        kind = self._library.BatchPrefillWithPagedKVCacheWrapper
        wrapper = kind(self._workspace, backend=backend)
        self._plan(wrapper, (offsets, *pages), q_dtype, causal=causal)
        return wrapper

    def _plan(
        self, wrapper: Any, extents: tuple[Tensor, ...], q_dtype: torch.dtype, **options: Any
    ) -> None:
        load = self._load
        wrapper.plan(
            *extents,
            load.heads,
            load.kv_heads,
            load.dim,
            load.page,
            window_left=load.window - 1,
            q_data_type=q_dtype,
            kv_data_type=load.dtype,
            o_data_type=load.out_dtype,
            **options,
        )
