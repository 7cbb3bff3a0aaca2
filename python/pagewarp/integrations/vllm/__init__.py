"""The vLLM plugin: `--attention-backend PAGEWARP`.

Every vLLM process calls `register`. It adds names, and vLLM imports a class when it is picked. It
also hooks vLLM's choices for each layer, which it changes only under one of those names.
"""

from enum import Enum
from typing import Any

from pagewarp.integrations.vllm import hooks

_BACKENDS = {
    "PAGEWARP": f"{__name__}.backend.PagewarpBackend",
    "PAGEWARP_MLA": f"{__name__}.latent.PagewarpMLABackend",
}
_PREFILL_BACKENDS = {"PAGEWARP": f"{__name__}.latent.PagewarpMLAPrefill"}


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    from vllm.v1.attention.backends.mla.prefill import registry as prefill
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    for names, add, backends in (
        (AttentionBackendEnum, register_backend, _BACKENDS),
        (prefill.MLAPrefillBackendEnum, prefill.register_mla_prefill_backend, _PREFILL_BACKENDS),
    ):
        for name, path in backends.items():
            if name not in names.__members__:
                add(name, path)
                _register_when_unpickled(names[name])
    hooks.install()


def _register_when_unpickled(member: Any) -> None:
    """A spawned process unpickles its configuration, with this name, before it loads plugins."""
    member.__reduce_ex__ = lambda _protocol: (_registered, (type(member), member.name))


def _registered(names: type[Enum], name: str) -> Enum:
    register()
    return names[name]
