"""Finds the peers that do not come with PyTorch, each when a workload first asks for it."""

import importlib
import importlib.metadata
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType

from pagewarp import _shim
from pagewarp._tools.bench import summarize
from pagewarp._tools.bench.results import library_of

_EXPERTS = "vllm.model_executor.layers.fused_moe"
# By library: its package, and the names that its module may have.
SOURCES = {
    "fa3": ("flash-attn-3", "flash_attn_interface", "flash_attn_3.flash_attn_interface"),
    "flashinfer": ("flashinfer-python", "flashinfer"),
    "fa4": ("flash-attn-4", "flash_attn.cute.interface"),
    "vllm-fa3": ("vllm", "vllm.vllm_flash_attn"),
    "flashmla": ("vllm", "vllm.v1.attention.ops.flashmla"),
    "deepgemm": ("vllm", "vllm.third_party.deep_gemm"),
    "quack": ("quack-kernels", "quack.gemm_interface"),
    "vllm-indexer": ("vllm", "vllm.utils.deep_gemm"),
    "triton": ("vllm", _EXPERTS),
    "triton-kernels": ("vllm", f"{_EXPERTS}.experts.gpt_oss_triton_kernels_moe"),
    "humming": ("humming-kernels", "humming"),
    "sonic": ("sonic-moe", "sonicmoe.functional"),
}
# The peers read these as they are imported. A value that the user has set stays.
ENVIRONMENT = {
    # vLLM's default. Unset, the place would depend on whether vLLM makes DeepGEMM's first call.
    "DG_JIT_CACHE_DIR": os.path.expanduser("~/.cache/vllm/deep_gemm"),
    "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1",  # Or it compiles anew in each process.
    "QUACK_COMPILE_WORKERS": str(min(16, len(os.sched_getaffinity(0)))),
    "QUACK_FORCE_CACHE_UPDATE": "1",  # Its saved tiles may have been timed on a shared GPU.
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_USE_DEEP_GEMM_E8M0": "0",  # Or it rounds the weights again, to power-of-two scales.
}


class Peers:
    """Without `search`, there are only those that are given."""

    def __init__(
        self,
        given: Mapping[str, ModuleType] | None = None,
        *,
        search: bool = False,
        skipped: Collection[str] = (),
    ) -> None:
        self._modules = dict(given or {})
        self._search = search
        self._skipped = skipped
        self.packages: dict[str, str] = {}
        self.absent: dict[str, str] = {}  # Why.

    def skips(self, variant: str) -> bool:
        return variant in self._skipped or library_of(variant) in self._skipped

    def get(self, library: str) -> ModuleType | None:
        if self._search and library not in self._modules and library not in self.absent:
            package, *names = SOURCES[library]
            found = "--skip names it" if self.skips(library) else _import(names)
            if isinstance(found, str):
                self.absent[library] = found
            else:
                self._modules[library], self.packages[library] = found, _with_version(package)
        return self._modules.get(library)


def _import(names: list[str]) -> ModuleType | str:
    """The first that is installed, or why there is none."""
    for name in names:
        try:
            module = importlib.import_module(name)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
                continue
            return f"its import fails with {summarize(error)}"
        return "pagewarp's shim has taken its name" if _is_ours(module) else module
    return "it is not installed"


def _is_ours(module: ModuleType) -> bool:
    function = getattr(module, "flash_attn_func", None)
    borrowed = getattr(function, "__module__", "").partition(".")[0] == "pagewarp"
    return borrowed or Path(module.__file__ or "").is_relative_to(_shim.FOLDER)


def _with_version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return package
