"""vLLM's `PAGEWARP_MLA` back end for the latent cache, and its partner for long prompts."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import pagewarp
from pagewarp.integrations.vllm.backend import HopperBackend, refuse
from pagewarp.integrations.vllm.layer import Scales, append_latent, attend_latent


@dataclass
class _Decodes(MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int


class PagewarpMLABuilder(MLACommonMetadataBuilder):
    """Gathers what every MLA layer of a step reads."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    # Requests with more queries expand the cache into heads, at under a third of the arithmetic.
    reorder_batch_threshold = 128

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        **_: object,
    ) -> _Decodes:
        longest = int(query_start_loc_cpu.diff().max())
        return _Decodes(block_table_tensor, seq_lens_device, None, query_start_loc_device, longest)


class PagewarpMLAImpl(MLACommonImpl):
    """One MLA layer's cache write and attention."""

    supports_pcp = False

    def __init__(self, **options: Any) -> None:
        refuse(**{name: options[name] for name in ("alibi_slopes", "logits_soft_cap")})
        rank, rope = options["kv_lora_rank"], options["qk_rope_head_dim"]
        if rank > 512 or not 0 < rope <= 64:
            raise ValueError(
                f"kv_lora_rank is {rank} and qk_rope_head_dim {rope}; "
                "pagewarp expects up to 512, and 8 to 64"
            )
        super().__init__(**options)
        self.supports_quant_query_input = False

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            append_latent(kv_c_normed, k_pe, kv_cache, slot_mapping.flatten(), k_scale)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        layer: Scales,
    ) -> tuple[Tensor, None]:
        if isinstance(q, Tensor):
            q = q[..., : self.kv_lora_rank], q[..., self.kv_lora_rank :]
        decodes: _Decodes = attn_metadata.decode
        out = attend_latent(
            *q,
            kv_c_and_k_pe_cache,
            self.scale,
            offsets=decodes.query_start_loc,
            lengths=decodes.seq_lens,
            table=decodes.block_table,
            longest_query=decodes.max_query_len,
            descale=layer._k_scale,
        )
        return out, None


class PagewarpMLABackend(HopperBackend, MLACommonBackend):
    """Latent attention over the cache as it is stored, in 16 bits or FP8."""

    @staticmethod
    def get_name() -> str:
        return "PAGEWARP_MLA"

    @staticmethod
    def get_impl_cls() -> type[PagewarpMLAImpl]:
        return PagewarpMLAImpl

    @staticmethod
    def get_builder_cls() -> type[PagewarpMLABuilder]:
        return PagewarpMLABuilder


class PagewarpMLAPrefill(MLAPrefillBackend):
    """Attention over keys that vLLM has expanded into heads. It merges the parts itself."""

    @staticmethod
    def get_name() -> str:
        return "PAGEWARP"

    @classmethod
    def supports_compute_capability(cls, device_capability: tuple[int, int] | None) -> bool:
        return HopperBackend.supports_compute_capability(device_capability or (0, 0))

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        refuse(output_scale=output_scale)
        offsets = self._prefill_metadata.query_start_loc
        return pagewarp.attention(
            q,
            k,
            v,
            causal=True,
            scale=self.scale,
            cu_seqlens_q=offsets,
            cu_seqlens_k=offsets,
            out=out,
            return_lse=return_softmax_lse,
        )

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Any:
        return pagewarp.attention(
            q,
            k,
            v,
            scale=self.scale,
            cu_seqlens_q=chunk.query_start_loc,
            cu_seqlens_k=chunk.cu_seq_lens,
            out=out,
            return_lse=True,
        )
