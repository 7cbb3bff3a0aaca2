"""Lets vLLM's CUDA wheel run its engine and its GPU model runner on CPU tensors.

vLLM's CPU platform does most of that. It ignores the chosen back end, so the CUDA platform's
selection takes its place, told that there is a Hopper GPU. Layers use their PyTorch forms.
"""

import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from triton.runtime.interpreter import interpreter_builder
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.mla.prefill import selector as prefill_selector

HOPPER = DeviceCapability(9, 0)
MLA = "vllm.model_executor.layers.attention.mla_attention"


def answer_of(result):
    """A request's tokens, and their log-probabilities."""
    [output] = result.outputs
    chosen = zip(output.logprobs, output.token_ids, strict=True)
    return list(output.token_ids), [candidates[token].logprob for candidates, token in chosen]


def install(patch):
    # This library needs a GPU driver to load.
    patch.setitem(sys.modules, "vllm._C_stable_libtorch", ModuleType("_C_stable_libtorch"))
    from vllm.platforms.cuda import CudaPlatformBase

    for name in "get_attn_backend_cls", "get_valid_backends":
        patch.setattr(CpuPlatform, name, vars(CudaPlatformBase)[name], raising=False)
    patch.setattr(CpuPlatform, "get_device_capability", lambda *_, **__: HOPPER)
    patch.setattr(torch.ops._C, "init_cpu_memory_env", lambda _: None, raising=False)
    # With AMX, vLLM would pack weights for kernels that only its CPU wheel has.
    patch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    # A third of the interpreter's time goes into overflow checks, which only its debug mode reads.
    options = replace(interpreter_builder.options, sanitize_overflow=False)
    patch.setattr(interpreter_builder, "options", options)
    configure = CpuPlatform.check_and_update_config

    def keep_scheduling(_, config):
        """With latent attention, the CPU platform allows no chunks, prefix cache or page size."""
        scheduler, cache = config.scheduler_config, config.cache_config
        asked = scheduler.max_num_batched_tokens, cache.block_size
        configure(config)
        scheduler.max_num_batched_tokens, cache.block_size = asked
        scheduler.enable_chunked_prefill = cache.enable_prefix_caching = True

    patch.setattr(CpuPlatform, "check_and_update_config", classmethod(keep_scheduling))

    # On a CPU, vLLM would not look at the name of the prefill back end.
    hopper = SimpleNamespace(is_cpu=lambda: False, get_device_capability=lambda: HOPPER)
    choose_prefill = prefill_selector.get_mla_prefill_backend

    def prefill_backend(config):
        if config.attention_config.mla_prefill_backend is None:
            return choose_prefill(config)
        with mock.patch("vllm.platforms.current_platform", hopper):
            return choose_prefill(config)

    patch.setattr(f"{MLA}.get_mla_prefill_backend", prefill_backend)

    from pagewarp.integrations.vllm.backend import HopperBackend
    from pagewarp.integrations.vllm.latent import PagewarpMLAPrefill
    from pagewarp.integrations.vllm.sparse import PagewarpSparseBackend

    # Whole models run in float32, where a tolerance can be tight.
    for backend in HopperBackend, PagewarpMLAPrefill, PagewarpSparseBackend:
        patch.setattr(backend, "supported_dtypes", [*backend.supported_dtypes, torch.float32])


def skip_expert_kernels(patch):
    """Each method picks kernels of vLLM's own as it is made, and this wheel has none for a CPU."""
    for chooser in (
        "fused_moe.unquantized_fused_moe_method.select_unquantized_moe_backend",
        "quantization.fp8.select_fp8_moe_backend",
        "quantization.mxfp4.select_mxfp4_moe_backend",
        "quantization.mxfp4.select_deepseek_v4_mxfp4_moe_backend",
        "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_wna16"
        ".select_wna16_moe_backend",
    ):
        patch.setattr(f"vllm.model_executor.layers.{chooser}", lambda *_, **__: (None, None))
