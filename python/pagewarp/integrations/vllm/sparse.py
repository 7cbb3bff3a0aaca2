"""vLLM's back end for the sparse latent attention of DeepSeek-V3.2 and GLM-5.

vLLM's base classes turn the indexer's positions into rows of the cache. A step whose prompts all
fit in a list goes to the dense prefill back end, at under a third of the arithmetic.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view
from vllm.v1.attention.ops.metadata import compute_token_to_req_indices

import pagewarp
from pagewarp.integrations.vllm.backend import FP8_CACHES, HopperBackend
from pagewarp.integrations.vllm.hooks import wrap
from pagewarp.integrations.vllm.latent import PagewarpMLABuilder


class PagewarpSparseBuilder(SparseMLACommonMetadataBuilder):
    """Gathers what every sparse layer of a step reads."""

    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        longest = PagewarpMLABuilder.reorder_batch_threshold
        self._init_reorder_batch_threshold(longest, supports_spec_as_decode=True)
        if envs.VLLM_BATCH_INVARIANT:  # The dense back end would give a prompt other bits.
            self.vllm_config.attention_config.sparse_mla_force_mqa = True

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """Each row's request is all that is not a view of the runner's buffers."""
        if rows := metadata.num_decode_tokens:
            requests = metadata.req_id_per_token
            compute_token_to_req_indices(metadata.query_start_loc, requests, rows, rows)


class PagewarpSparseImpl(SparseMLACommonImpl):
    """One layer's attention. The model writes the cache, in its kernel for norm and rotary."""

    supports_pcp = False
    # Spares a layer that shares its list with no other the hop to a second stream.
    group_conversion_decode_only = True

    def _forward_mqa_kernel(
        self,
        q: tuple[Tensor, Tensor],
        kv_cache: Tensor,
        topk_indices: Tensor,
        valid_counts: Tensor,
        *,
        block_size: int,
        **_: object,
    ) -> tuple[Tensor, None]:
        q_latent, q_rope = q
        # The indices count other layers' rows between the pages too, so each row is a page.
        rows = flat_kv_row_view(kv_cache, block_size)[0][:, None]
        out = pagewarp.sparse_attention(
            q_rope,
            rows,
            topk_indices,
            qv=q_latent,
            scale=self.scale,
            cache_format="ds-v3.2" if self.kv_cache_dtype == "fp8_ds_mla" else None,
            counts=valid_counts,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
        return out, None


class PagewarpSparseBackend(HopperBackend):
    """Sparse latent attention over a bfloat16 cache or DeepSeek's FP8 records."""

    supported_dtypes: ClassVar = [torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "fp8_ds_mla", *FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        return "PAGEWARP"

    @staticmethod
    def get_impl_cls() -> type[PagewarpSparseImpl]:
        return PagewarpSparseImpl

    @staticmethod
    def get_builder_cls() -> type[PagewarpSparseBuilder]:
        return PagewarpSparseBuilder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [576]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True


def sparse_backend() -> type[PagewarpSparseBackend]:
    """The back end, for which `--kv-cache-dtype fp8` then means what it does for FlashMLA's."""
    wrap(mla_attention, "_canonicalize_sparse_mla_kv_cache_dtype", _cache_type)
    return PagewarpSparseBackend


def _cache_type(by_name: Callable[[type, str], str], backend: type, asked: str) -> str:
    is_record = backend is PagewarpSparseBackend and asked in FP8_CACHES
    return "fp8_ds_mla" if is_record else by_name(backend, asked)
