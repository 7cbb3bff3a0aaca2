"""SGLang's indexer on `pagewarp.select_keys`. It still projects, quantises and writes its cache."""

from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from sglang.srt.runtime_context import get_exec
from torch import Tensor

import pagewarp


class PagewarpIndexer(Indexer):
    """What pagewarp replaces: the scores and the top-k.

    `weights` ends in an axis of 1. Rows past the metadata's are padding, and list no key.
    """

    def _should_skip_logits_computation(self, forward_batch: Any) -> bool:
        """For a batch of short prompts, SGLang has another writer of keys and lists."""
        if get_exec().deterministic.enable_deterministic_inference:
            return False
        return bool(super()._should_skip_logits_computation(forward_batch))

    def _get_topk_paged(
        self, forward_batch: Any, layer_id: int, q_fp8: Tensor, weights: Tensor, metadata: Any
    ) -> Tensor:
        """Decoding and speculation, where all requests have equally many rows."""
        table, lengths = metadata.get_page_table_64(), metadata.get_seqlens_expanded()
        chosen = self._new_lists(q_fp8, len(lengths))
        if requests := len(metadata.get_seqlens_int32()):
            # SGLang repeats a request's pages for each row. Together, its rows read them once.
            each = len(table) // requests
            q, weights, lengths, out = (
                x[: len(lengths)].unflatten(0, (-1, each))
                for x in (q_fp8, weights, lengths, chosen)
            )
            positions = metadata.force_unfused_topk
            self._select(layer_id, q, weights, lengths, table[::each], None, positions, out)
        return chosen

    def _get_topk_ragged(
        self,
        forward_batch: Any,
        layer_id: int,
        q_fp8: Tensor,
        weights: Tensor,
        metadata: Any,
        topk_result: Tensor | None = None,
        x: object = None,
    ) -> Tensor:
        """Prefill and mixed steps. A prefill graph passes `topk_result`, which is full of -1."""
        step, table = metadata.attn_metadata, metadata.get_page_table_64()
        lengths = metadata.get_seqlens_expanded()
        chosen = self._new_lists(q_fp8, len(lengths)) if topk_result is None else topk_result
        q, weights, out = (each[: len(lengths)] for each in (q_fp8, weights, chosen))
        # Some of SGLang's kernels read a copy of all requests' keys, laid end to end.
        is_copied = metadata.topk_transform_method == TopkTransformMethod.RAGGED
        positions = is_copied or metadata.force_unfused_topk
        self._select(layer_id, q, weights, lengths, table, step.cu_seqlens_q, positions, out)
        if is_copied and not metadata.force_unfused_topk:
            out += (out >= 0) * step.topk_indices_offset[:, None]
        return chosen

    def _new_lists(self, q: Tensor, rows: int) -> Tensor:
        lists = q.new_empty(len(q), self.index_topk, dtype=torch.int32)
        lists[rows:] = -1
        return lists

    def _select(
        self,
        layer_id: int,
        q: Tensor,
        weights: Tensor,
        lengths: Tensor,
        table: Tensor,
        offsets: Tensor | None,
        positions: bool,
        out: Tensor,
    ) -> None:
        pool = get_token_to_kv_pool()
        pagewarp.select_keys(
            q,
            pool.get_index_k_with_scale_buffer(layer_id).unflatten(1, (pool.index_page_size, -1)),
            weights.squeeze(-1),
            self.index_topk,
            page_table=table,
            cu_seqlens_q=offsets,
            row_lengths=lengths,
            return_positions=positions,
            out=out,
            sm_margin=int(self.logits_with_pp_recv),  # A pipeline stage receives meanwhile.
        )
