"""Back ends for a draft model under EAGLE, EAGLE3 or STANDALONE speculation."""

from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from pagewarp.integrations.sglang import NAME
from pagewarp.integrations.sglang.backend import PagewarpBackend
from pagewarp.integrations.sglang.steps import later_draft_step


class PagewarpDraftBackend:
    """One back end for each decoding step of a draft. Only the first describes the batch."""

    requires_eager_metadata = True
    forward_metadata = None

    def __init__(self, runner: Any, steps: int) -> None:
        self.runner_ids = runner.runner_ids
        # The last step's tokens are verified without going through the draft model.
        self.attn_backends = [PagewarpBackend(runner, (index, steps)) for index in range(steps - 1)]
        self.attn_backend_list = self.attn_backends
        self._first, *self._later = self.attn_backends
        self.needs_cpu_seq_lens = self._first.needs_cpu_seq_lens

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._first.init_cuda_graph_state(max_bs, max_num_tokens)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._first.init_forward_metadata(forward_batch)
        self._follow(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self._first.init_forward_metadata_out_graph(forward_batch, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._first.init_forward_metadata_in_graph(forward_batch)
        self._follow(forward_batch)

    def _follow(self, forward_batch: Any) -> None:
        for index, backend in enumerate(self._later, 1):
            backend.forward_metadata = later_draft_step(self._first.forward_metadata, index)
            backend.init_forward_metadata_in_graph(forward_batch)


@cache
def register() -> None:
    """SGLang looks a draft's back ends up in tables that a plugin reaches only by a hook."""
    target = "sglang.srt.speculative.draft_utils.DraftBackendFactory._create_backend"
    HookRegistry.register(target, _with_pagewarp, HookType.AROUND)
    HookRegistry.apply_hooks()


def _with_pagewarp(
    create: Callable[..., Any],
    factory: Any,
    backend_name: str,
    backend_map: dict[str, Any],
    error_template: str,
    stamps_children: bool = False,
) -> Any:
    def ours() -> tuple[str, object]:
        runner = factory.draft_model_runner
        if stamps_children:
            return NAME, PagewarpDraftBackend(runner, factory.speculative_num_steps)
        return NAME, PagewarpBackend(runner)

    backend_map = {**backend_map, NAME: ours}
    return create(factory, backend_name, backend_map, error_template, stamps_children)
