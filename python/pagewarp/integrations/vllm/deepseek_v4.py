"""DeepSeek-V4's attention in vLLM: the window and the compressed keys, read where they lie."""

from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens
from vllm.models.deepseek_v4.nvidia.flashinfer_sparse import pad_to_supported_q_heads
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention

import pagewarp

# Each row's slots, and their number.
Lists = tuple[Tensor, Tensor] | tuple[None, None]


class PagewarpV4Attention(DeepseekV4FlashMLAAttention):
    """vLLM's layer for Hopper, with its caches, their writers and its metadata."""

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        """The kernel that prepares the queries writes 8, 16, 32, 64 or 128 heads."""
        return int(pad_to_supported_q_heads(num_heads))

    def forward_mqa(self, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        steps = get_forward_context().attn_metadata
        if steps is None:  # vLLM is measuring memory, and has no cache yet.
            output.zero_()
            return
        window, compressed = steps[self.swa_cache_layer.prefix], steps.get(self.prefix)
        # vLLM lists the decoding rows' windows in one buffer, and the other rows' in another.
        middle = window.num_decode_tokens
        end = middle + window.num_prefill_tokens
        for rows, slots, counts in (
            (slice(0, middle), window.decode_swa_indices, window.decode_swa_lens),
            (slice(middle, end), window.prefill_swa_indices, window.prefill_swa_lens),
        ):
            if rows.start == rows.stop:
                continue
            extra_slots, extra_counts = self._compressed_lists(rows, window, compressed)
            pagewarp.sparse_attention(
                q[rows, : self.n_local_heads],
                self.swa_cache_layer.kv_cache,
                slots[:, 0],
                scale=self.scale,
                cache_format="ds-v4",
                counts=counts,
                sinks=self.attn_sink[: self.n_local_heads],
                extra_cache=None if extra_slots is None else self.kv_cache,
                extra_slots=extra_slots,
                extra_counts=extra_counts,
                out=output[rows, : self.n_local_heads],
            )

    def _compressed_lists(self, rows: slice, window: Any, compressed: Any) -> Lists:
        if self.compress_ratio == 1:
            return None, None
        if self.indexer is not None:
            chosen = self.topk_indices_buffer[rows]
        elif rows.start == window.num_decode_tokens:
            chosen = compressed.c128a_prefill_topk_indices
        else:  # Here alone, vLLM's builder has already turned positions into slots.
            slots = compressed.c128a_global_decode_topk_indices
            return slots[:, 0], compressed.c128a_decode_topk_lens
        lists: Lists = compute_global_topk_indices_and_lens(
            chosen,
            window.token_to_req_indices[rows],
            compressed.block_table,
            compressed.block_size // self.compress_ratio,
            window.is_valid_token[rows],
        )
        return lists
