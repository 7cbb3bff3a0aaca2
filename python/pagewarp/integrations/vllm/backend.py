"""vLLM's `PAGEWARP` back end: what it accepts, and the classes through which vLLM calls it."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)

from pagewarp.integrations.vllm.context_parallel import (
    DividedSteps,
    GroupExchange,
    in_exchange,
    in_plain_layer,
    is_divided,
    refuse_divided,
)
from pagewarp.integrations.vllm.divided import DividedLayer, Exchange
from pagewarp.integrations.vllm.images import ImageSteps, check_windows
from pagewarp.integrations.vllm.layer import Layer, Scales, Step

FP8_CACHES = "fp8", "fp8_e4m3"
_ENCODERS = AttentionType.ENCODER, AttentionType.ENCODER_ONLY
_image_steps = ImageSteps()


class PagewarpBuilder(AttentionMetadataBuilder):
    """Gathers what every layer of a step reads."""

    supports_update_block_table = True
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._divided = self._divide_layers() if is_divided(self.kv_cache_spec) else None

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """A full graph has no mask, so it serves only decoding if prompts may have image ranges."""
        if vllm_config.model_config.is_mm_prefix_lm:
            return AttentionCGSupport.UNIFORM_BATCH
        return AttentionCGSupport.ALWAYS

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int | None:
        """Such a graph still takes any number of drafts from each request."""
        if not vllm_config.model_config.is_mm_prefix_lm:
            return None
        return int(vllm_config.scheduler_config.max_num_batched_tokens)

    def _layers(self) -> list[Any]:
        context = self.vllm_config.compilation_config.static_forward_context
        return [context[name] for name in self.layer_names]

    def _divide_layers(self) -> DividedSteps | None:
        config, layers = self.vllm_config, self._layers()
        if all(layer.attn_type in _ENCODERS for layer in layers):  # They have no cache.
            return None
        # vLLM's wrappers rewrite lengths, tables or slots as if they were those of a whole cache.
        wrapper = {type(layers[0]).__name__: type(self).build is not PagewarpBuilder.build}
        for layer in layers:
            refuse_divided(wrapper, in_plain_layer(config, layer), in_exchange(config))
            layer.impl.divide(GroupExchange(config))
        return DividedSteps(config, self.device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        common = common_attn_metadata
        if isinstance(common.causal, Tensor):
            raise ValueError("pagewarp does not support a causal flag for each request")
        if images := _image_steps.of(common):
            # A model may pass ranges without saying so when the back end is picked.
            refuse_divided({"image ranges": self._divided is not None})
            if envs.VLLM_BATCH_INVARIANT:
                raise ValueError(
                    "pagewarp does not support image ranges under VLLM_BATCH_INVARIANT"
                )
            check_windows(images, self._layers())
        step = Step(
            num_actual_tokens=common.num_actual_tokens,
            max_query_len=common.max_query_len,
            max_seq_len=common.max_seq_len,
            query_start_loc=common.query_start_loc,
            seq_lens=common.seq_lens,
            block_table=common.block_table_tensor,
            slot_mapping=common.slot_mapping,
            causal=common.causal,
            mm_prefix_range=images,
        )
        return step if self._divided is None else self._divided.divide(step, common)

    def update_block_table(self, metadata: Step, blk_table: Tensor, slot_mapping: Tensor) -> Step:
        return replace(metadata, block_table=blk_table, slot_mapping=slot_mapping)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """The drafter advances the lengths in place. Only a rank's counts derive from them."""
        if self._divided is not None:
            self._divided.recount(metadata)


class PagewarpImpl(AttentionImpl):
    """One layer's cache write and attention."""

    supports_dcp = True
    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: object,
    ) -> None:
        refuse(**others)
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self._is_encoder = attn_type in _ENCODERS
        softcap, invariant = logits_soft_cap or 0.0, envs.VLLM_BATCH_INVARIANT
        self.alibi_slopes = None
        if alibi_slopes is not None:  # vLLM builds a model with its device as the default.
            self.alibi_slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32)
        self._layer = Layer(
            head_size, self.scale, sliding_window, softcap, sinks, invariant, self.alibi_slopes
        )
        self._divided: DividedLayer | None = None

    def divide(self, exchange: Exchange) -> None:
        """From now on the cache holds only this rank's share of the tokens."""
        self._divided = DividedLayer(self._layer, exchange)

    def do_kv_cache_update(
        self, layer: Scales, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """For keys that no query comes with, such as the context of a DFlash draft."""
        if not self._is_encoder:
            self._layer.append(layer, key, value, kv_cache, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        refuse(output_scale=output_scale, output_block_scale=output_block_scale)
        new = None
        # A speculator may tell a layer to share another's cache after it is built.
        if key is not None and value is not None and layer.kv_sharing_target_layer_name is None:
            new = key, value
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet.
            output.zero_()
        elif self._is_encoder:
            assert key is not None
            assert value is not None
            self._layer.encode(query, key, value, attn_metadata, output)
        elif self._divided is None:
            self._layer.attend(layer, query, kv_cache, attn_metadata, output, new)
        else:
            if new is not None:
                self._layer.append(layer, *new, kv_cache, attn_metadata.slot_mapping)
            self._divided.attend(layer, query, key, value, kv_cache, attn_metadata, output)
        return output


class HopperBackend(AttentionBackend):
    """What the plain, the latent and the sparse back end ask of the machine and the cache."""

    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_CACHES]

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: tuple[int, int]) -> bool:
        return tuple(capability) == (9, 0)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: object
    ) -> str | None:
        if current_platform.is_cuda() and not torch.ops.pagewarp.built_with_cuda():
            return "pagewarp was built without CUDA"
        if kv_cache_dtype in FP8_CACHES and (reason := cls.why_not_fp8(head_size)):
            return reason
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"kv_cache_dtype {kv_cache_dtype} is not the model's {dtype}"
        return None

    @staticmethod
    def why_not_fp8(head_size: int) -> str | None:
        return None


class PagewarpBackend(HopperBackend):
    """`--attention-backend PAGEWARP`: MHA and GQA over a 16-bit or FP8 cache."""

    forward_includes_kv_cache_update = True

    @staticmethod
    def get_name() -> str:
        return "PAGEWARP"

    @staticmethod
    def get_impl_cls() -> type[PagewarpImpl]:
        return PagewarpImpl

    @staticmethod
    def get_builder_cls() -> type[PagewarpBuilder]:
        return PagewarpBuilder

    @staticmethod
    def why_not_fp8(head_size: int) -> str | None:
        if head_size > 256 or head_size % 16:
            return "an FP8 cache needs a head_size that is a multiple of 16, up to 256"
        return None

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(8, 513, 8))

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v in cls.get_supported_head_sizes()

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ("decoder", "encoder", "encoder_only", "encoder_decoder")

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


def in_machine() -> dict[str, bool]:
    """Obstacles for the parts that vLLM validates no back end for, and whether each is there."""
    if not current_platform.is_cuda():
        return {}
    capability = current_platform.get_device_capability()
    return {
        "a GPU other than Hopper": not HopperBackend.supports_compute_capability(capability),
        "a GPU, having been built without CUDA": not torch.ops.pagewarp.built_with_cuda(),
    }


def refuse(**options: object) -> None:
    """Raises for the first of `options` that is given."""
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"pagewarp does not support {name}; choose another attention back end")
