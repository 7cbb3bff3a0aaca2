"""SGLang's `dsa` back end on `pagewarp.sparse_attention`.

SGLang still describes each step, writes the cache and hands lists from layer to layer.
"""

from functools import cache
from typing import Any

import torch
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec
from torch import Tensor

import pagewarp
from pagewarp.integrations._engine_parts import Part
from pagewarp.integrations.sglang.indexer import PagewarpIndexer
from pagewarp.integrations.sglang.layer import paged
from pagewarp.integrations.sglang.log import report
from pagewarp.integrations.sglang.sparse_support import indexers_of, takes
from pagewarp.integrations.sglang.support import check_device


@cache
def register() -> None:
    """SGLang builds the target's and the draft's back ends in several places, all of one class."""
    target = "sglang.srt.layers.attention.dsa_backend.DeepseekSparseAttnBackend.__init__"
    HookRegistry.register(target, _created, HookType.AFTER)
    HookRegistry.apply_hooks()


def _created(_result: None, backend: Any, model_runner: Any, *_: object, **__: object) -> None:
    adopt(backend, model_runner)


def adopt(backend: Any, runner: Any) -> None:
    """Takes what pagewarp can run of a new back end and its model, and notes who runs each part."""
    check_device(runner)  # The experts are pagewarp's, whoever attends.
    attends, selects = (takes(x, backend, runner) for x in (Part.SPARSE_ATTENTION, Part.INDEXER))
    if get_exec().deterministic.enable_deterministic_inference:
        if not (attends and selects):
            report()
            raise ValueError(
                "--enable-deterministic-inference needs pagewarp for both a sparse model's "
                "attention and its indexer. Its table in the log says why it had to leave one."
            )
        backend.supports_mha_one_shot = False  # Expanded keys would give a prompt other bits.
    if attends:
        backend.__class__ = PagewarpSparseBackend
        # Of SGLang's routes to a kernel, this one passes the cache as it lies, with slots, counts
        # and both parts of the query. It also makes no plan for FlashMLA.
        backend.dsa_prefill_impl = backend.dsa_decode_impl = "fa3"
    if selects:
        for indexer in indexers_of(runner):
            indexer.__class__ = PagewarpIndexer


class PagewarpSparseBackend(DeepseekSparseAttnBackend):
    """What pagewarp replaces: the two methods that call FlashAttention."""

    def _forward_fa3(
        self,
        *,
        q_nope: Tensor,
        q_rope: Tensor,
        kv_cache: Tensor,
        page_table: Tensor,
        cache_seqlens: Tensor,
        sm_scale: float,
        **_: object,
    ) -> Tensor:
        """SGLang calls each row's slots its page table, and their count its length."""
        is_packed, rows = self.dsa_kv_cache_store_fp8, len(q_nope)
        records = kv_cache.view(torch.uint8) if is_packed else kv_cache
        out: Tensor = pagewarp.sparse_attention(
            q_rope,
            paged(records, self.physical_page_size).squeeze(2),
            page_table,
            qv=q_nope,
            scale=sm_scale,
            cache_format="ds-v3.2" if is_packed else None,
            # Parallelism may pad either the counts or the rows. A row of padding lists no slot.
            counts=cache_seqlens[:rows] if len(cache_seqlens) >= rows else None,
            batch_invariant=get_exec().deterministic.enable_deterministic_inference,
        )
        return out

    def _forward_standard_mha(
        self, *, q: Tensor, k: Tensor, v: Tensor, layer: Any, metadata: Any, **_: object
    ) -> Tensor:
        """SGLang expands the keys into heads for prompts so short that all would be selected."""
        out: Tensor = pagewarp.attention(
            q.view(-1, layer.tp_q_head_num, layer.qk_head_dim),
            k,
            v,
            causal=True,
            scale=layer.scaling,
            cu_seqlens_q=metadata.cu_seqlens_q,
            cu_seqlens_k=metadata.cu_seqlens_k,
            max_seqlen_q=metadata.max_seq_len_q,
        )
        return out
