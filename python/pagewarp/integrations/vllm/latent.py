"""vLLM's `PAGEWARP_MLA` back end for the latent cache, and its partner for long prompts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, max_decode_query_len
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import pagewarp
from pagewarp.integrations.vllm.backend import HopperBackend, refuse
from pagewarp.integrations.vllm.context_parallel import (
    in_draft,
    in_exchange,
    is_divided,
    own_share,
    refuse_divided,
)
from pagewarp.integrations.vllm.divided import MASKED_KEYS, share_options
from pagewarp.integrations.vllm.layer import Scales, append_latent, attend_latent

_ANY_QUERIES = 2**31 - 1


@dataclass
class _Decodes(MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int


@dataclass
class _DividedDecodes(_Decodes):
    """`seq_lens` counts this rank's keys, and `words` is the causal mask over them."""

    words: Tensor | None


class PagewarpMLABuilder(MLACommonMetadataBuilder):
    """Gathers what every MLA layer of a step reads."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    # Requests with more queries expand the cache into heads, at under a third of the arithmetic.
    reorder_batch_threshold = 128

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: Any,
        device: torch.device,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if divided := is_divided(kv_cache_spec):
            for name in layer_names:
                _check_divided(vllm_config, name)
            kwargs["supports_dcp_with_varlen"] = True
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, *args, **kwargs)
        if envs.VLLM_BATCH_INVARIANT:  # Expanded keys would give a prompt other bits.
            self.reorder_batch_threshold = _ANY_QUERIES
        if divided:
            config = self.vllm_config
            self.reorder_batch_threshold = MASKED_KEYS
            self._share = own_share(config)
            graphs = config.compilation_config.max_cudagraph_capture_size or 0
            tokens = max(config.scheduler_config.max_num_batched_tokens, graphs)
            self._words = torch.full((tokens,), -1, dtype=torch.int64, device=device)

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        dcp_tot_seq_lens_device: Tensor | None,
        **_: object,
    ) -> _Decodes:
        longest = int(query_start_loc_cpu.diff().max())
        offsets, lengths = query_start_loc_device, dcp_tot_seq_lens_device
        if lengths is None:
            return _Decodes(block_table_tensor, seq_lens_device, None, offsets, longest)
        words = None
        # A graph that was captured with drafts reads the words in a step without any too.
        if longest > 1 or self.vllm_config.speculative_config is not None:
            words = self._words[:num_decode_tokens]
            self._share.write_causal_words(offsets, lengths, words)
        return _DividedDecodes(
            block_table_tensor, seq_lens_device, lengths, offsets, longest, words
        )


def _check_divided(config: Any, name: str) -> None:
    layer = config.compilation_config.static_forward_context[name]
    # vLLM gives a layer that it built for one rank no way to reach the others.
    refuse_divided({in_draft("latent attention"): layer.impl.dcp_world_size == 1})
    widths = {"kv_lora_rank": layer.kv_lora_rank}
    if config.parallel_config.dcp_comm_backend == "a2a":  # It projects first, and then merges.
        widths["v_head_dim"] = layer.v_head_dim
    queries = max_decode_query_len(config)
    refuse_divided(
        {f"drafts of {queries} queries, which is over {MASKED_KEYS}": queries > MASKED_KEYS},
        in_exchange(config, **widths),
    )


class PagewarpMLAImpl(MLACommonImpl):
    """One MLA layer's cache write and attention."""

    supports_pcp = False
    supports_dcp = True
    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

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
    ) -> tuple[Tensor, Tensor | None]:
        if isinstance(q, Tensor):
            q = q[..., : self.kv_lora_rank], q[..., self.kv_lora_rank :]
        decodes = attn_metadata.decode
        is_share = decodes.dcp_tot_seq_lens is not None  # vLLM then merges the ranks' parts.
        result = attend_latent(
            *q,
            kv_c_and_k_pe_cache,
            self.scale,
            offsets=decodes.query_start_loc,
            lengths=decodes.seq_lens,
            table=decodes.block_table,
            longest_query=decodes.max_query_len,
            descale=layer._k_scale,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            **share_options(decodes.words) if is_share else {},
        )
        return (result[0], result[1].T) if is_share else (result, None)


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
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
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
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            out=out,
            return_lse=True,
        )
