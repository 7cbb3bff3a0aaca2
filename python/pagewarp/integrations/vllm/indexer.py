"""The indexer of DeepSeek-V3.2, GLM-5 and DeepSeek-V4 on `pagewarp.select_keys`.

One call serves a whole step. It fills vLLM's buffer with positions in the sequence, which any
sparse back end, a later layer and a draft model can read. The model writes the indexer's cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import (
    SparseAttnIndexer,
    should_skip_indexer_scoring,
)
from vllm.models.deepseek_v32 import attention as deepseek_v32
from vllm.v1.attention.backend import (
    AttentionMetadataBuilder,
    subclass_attention_backend_with_overrides,
)
from vllm.v1.attention.backends.mla.compressor_utils import get_compressed_slot_mapping
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadataBuilder

import pagewarp
from pagewarp._core.quantise_queries import quantise_queries
from pagewarp.integrations.vllm.hooks import wrap

_LARGEST_WORKSPACE = 256 << 20
_LONGEST_DRAFT = 64
_ADOPTED = "pagewarp_indexer"  # The hooks outlive an engine, so they look for this mark.


@dataclass
class IndexerStep:
    """One forward pass. The tensors are views of lasting buffers, as a CUDA graph needs."""

    offsets: Tensor
    table: Tensor
    lengths: Tensor | None  # For each request, or
    row_lengths: Tensor | None  # for each row if the keys are compressed.
    most_keys: int | None  # Of any row. None where a graph or a drafter may lengthen them.

    # DeepSeek-V4 reads these. No row is set apart as a decode.
    slot_mapping: Tensor
    max_seq_len: int
    num_prefill_tokens: int
    num_decode_tokens: int = 0


class PagewarpIndexerBuilder(AttentionMetadataBuilder):
    """Gathers what every indexer of a step reads."""

    # vLLM's other builders count on this answer to keep mixed steps out of full graphs.
    get_cudagraph_support = DeepseekV32IndexerMetadataBuilder.get_cudagraph_support

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ratio = self.kv_cache_spec.tokens_per_state
        self.supports_draft_decode_metadata_update = self._ratio == 1
        rows = self.vllm_config.scheduler_config.max_num_batched_tokens
        self._slots = torch.empty(rows, dtype=torch.int64, device=self.device)
        self._row_lengths = torch.empty(rows, dtype=torch.int32, device=self.device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> IndexerStep:
        common, ratio = common_attn_metadata, self._ratio
        rows, offsets = common.num_actual_tokens, common.query_start_loc
        table, slots = common.block_table_tensor, common.slot_mapping
        lengths, row_lengths = common.seq_lens, None
        if ratio > 1:
            page = self.kv_cache_spec.num_states
            slots = get_compressed_slot_mapping(
                rows, slots, offsets, lengths, table, page, ratio, out=self._slots
            )
            # A row sees a compressed key once it has seen all of that key's tokens.
            seen = (common.positions[:rows] + 1) // ratio
            lengths, row_lengths = None, self._row_lengths[:rows].copy_(seen)
        is_prefill = common.max_query_len > _LONGEST_DRAFT
        most_keys = common.max_seq_len // ratio if is_prefill else None
        return IndexerStep(
            offsets, table, lengths, row_lengths, most_keys, slots, common.max_seq_len, rows
        )

    def update_draft_decode_metadata(self, metadata: IndexerStep) -> None:
        """The drafter advances the lengths in place."""


class PagewarpIndexer(SparseAttnIndexer):
    """The module that DeepSeek-V4 calls."""

    def forward(self, hidden_states: Tensor, q: Tensor, k: None, weights: Tensor) -> Tensor:
        return _select(self.k_cache, q, weights, self.topk_indices_buffer)


def adopt(indexer: Any) -> None:
    """Gives a layer's finished indexer pagewarp's metadata and selection."""
    keys = indexer.k_cache
    backend = _with_builder(keys.get_attn_backend())
    keys.get_attn_backend = lambda: backend
    vars(keys)[_ADOPTED] = True
    indexer.indexer_op.__class__ = PagewarpIndexer
    wrap(deepseek_v32, "fused_q", _prepare_for_v32)
    wrap(deepseek_v32, "sparse_attn_indexer", _select_for_v32)


@cache
def _with_builder(backend: type) -> Any:
    """The cache keeps its page size and layout, which the model's writer depends on."""
    overrides = {
        "get_builder_cls": staticmethod(lambda: PagewarpIndexerBuilder),
        "supports_batch_invariance": staticmethod(lambda: True),
    }
    return subclass_attention_backend_with_overrides("Pagewarp", backend, overrides)


def _prepare_for_v32(own: Callable[..., Any], *args: Any, has_indexer: bool, **options: Any) -> Any:
    """vLLM's kernel spends three CTAs on each token's index head, so it only does the rest."""
    layers = get_forward_context().no_compile_layers.values()
    if not (has_indexer and any(_ADOPTED in vars(layer) for layer in layers)):
        return own(*args, has_indexer=has_indexer, **options)
    positions, _, _, q, cos_sin, _, _, weights, softmax_scale, head_scale = args
    *_, latent_q = own(*args, has_indexer=False, **options)
    interleaved, scale = options["index_rope_interleave"], softmax_scale * head_scale
    return *quantise_queries(q, weights, positions, cos_sin, interleaved, scale), latent_q


def _select_for_v32(own: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """DeepSeek-V3.2 calls a function, past its indexer's module."""
    _, name, _, q, _, _, weights, *_, out = args
    context = get_forward_context()
    keys = context.no_compile_layers[name]
    if _ADOPTED not in vars(keys):
        return own(*args, **options)
    attention = (context.attn_metadata or {}).get(options["dense_mha_metadata_layer_name"])
    if should_skip_indexer_scoring(attention, context.cudagraph_runtime_mode):
        return out
    return _select(keys, q, weights, out)


def _select(keys: Any, q: Tensor, weights: Tensor, out: Tensor) -> Tensor:
    steps = get_forward_context().attn_metadata
    if steps is None:  # vLLM is measuring memory, and gives the cache whatever is not taken now.
        torch.empty(_LARGEST_WORKSPACE, dtype=torch.uint8, device=q.device)
        return out
    step: IndexerStep = steps[keys.prefix]
    rows = step.num_prefill_tokens  # A piecewise graph pads the queries and not the step.
    table = step.table
    if step.most_keys is not None:  # The workspace then holds more rows at a time.
        table = table[:, : step.most_keys // keys.kv_cache.shape[1] + 1]
    pagewarp.select_keys(
        q[:rows],
        keys.kv_cache,
        weights[:rows],
        out.shape[1],
        page_table=table,
        seqused_k=step.lengths,
        cu_seqlens_q=step.offsets,
        row_lengths=step.row_lengths,
        return_positions=True,
        out=out[:rows],
    )
    return out
