"""Lets vLLM's CUDA wheel run its engine and its GPU model runner on CPU tensors.

vLLM's CPU platform does most of that. It ignores the chosen back end, so the CUDA platform's
selection takes its place, told that there is a Hopper GPU. Layers use their PyTorch forms.
"""

import sys
from types import ModuleType

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.mla.prefill import MLAPrefillBackendEnum

HOPPER = DeviceCapability(9, 0)


def install(patch):
    # This library needs a GPU driver to load.
    patch.setitem(sys.modules, "vllm._C_stable_libtorch", ModuleType("_C_stable_libtorch"))
    from vllm.platforms.cuda import CudaPlatformBase

    for name in "get_attn_backend_cls", "get_valid_backends":
        patch.setattr(CpuPlatform, name, vars(CudaPlatformBase)[name], raising=False)
    patch.setattr(CpuPlatform, "get_device_capability", lambda *_, **__: HOPPER)
    patch.setattr(torch.ops._C, "init_cpu_memory_env", lambda _: None, raising=False)
    configure = CpuPlatform.check_and_update_config

    def keep_scheduling(_, config):
        """With latent attention, the CPU platform turns off chunks and the prefix cache."""
        scheduler, cache = config.scheduler_config, config.cache_config
        budget = scheduler.max_num_batched_tokens
        configure(config)
        scheduler.max_num_batched_tokens = budget
        scheduler.enable_chunked_prefill = cache.enable_prefix_caching = True

    patch.setattr(CpuPlatform, "check_and_update_config", classmethod(keep_scheduling))

    from pagewarp.integrations.vllm.backend import HopperBackend

    def prefill_backend(_, model):
        backend = MLAPrefillBackendEnum["PAGEWARP"].get_class()
        assert not backend.validate_configuration(HOPPER, model._replace(dtype=torch.bfloat16))
        return backend

    patch.setattr(CpuPlatform, "get_mla_prefill_backend_cls", prefill_backend)
    # Whole models run in float32, where a tolerance can be tight.
    patch.setattr(
        HopperBackend, "supported_dtypes", [*HopperBackend.supported_dtypes, torch.float32]
    )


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
