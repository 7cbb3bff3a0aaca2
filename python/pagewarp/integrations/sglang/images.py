"""Gemma 3's image ranges. Its model masks them only for SGLang's own back ends, so they are read
from the batch.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.utils.log_utils import print_warning_once

from pagewarp.integrations._image_ranges import ImageRange, StepImages
from pagewarp.integrations.sglang.steps import Step


def of_prefill(batch: Any, step: Step) -> StepImages | None:
    """None for a step in which every query is causal."""
    if not batch.contains_image_inputs():
        return None
    cached, queries = batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu
    lengths = [sum(pair) for pair in zip(cached, queries, strict=True)]
    ranges = list(_ranges(batch))
    if any(r.begin < lengths[r.request] < r.end for r in ranges):
        print_warning_once(
            "A chunk of a prompt ends inside an image, whose earlier tokens cannot see its later "
            "ones. Pass --chunked-prefill-size -1 to keep images whole."
        )
    ahead = [r for r in ranges if r.looks_ahead(cached[r.request], lengths[r.request])]
    return StepImages(ahead, step.offsets, step.lengths, max(lengths)) if ahead else None


def _ranges(batch: Any) -> Iterator[ImageRange]:
    for request, inputs in enumerate(batch.mm_inputs):
        for item in () if inputs is None else inputs.mm_items:
            if item.is_image():
                yield from (ImageRange(request, first, last + 1) for first, last in item.offsets)


@cache
def keep_out_of_graphs() -> None:
    """A prefill graph is captured without images, and so without a mask.

    A back end's own veto would not pass SGLang's wrappers. Data-parallel ranks vote by this method.
    """
    runner = "sglang.srt.model_executor.runner.prefill_cuda_graph_runner.PrefillCudaGraphRunner"
    HookRegistry.register(f"{runner}.can_replay_locally", _without_images, HookType.AROUND)
    HookRegistry.apply_hooks()


def _without_images(can_replay: Callable[..., bool], runner: Any, **batch: Any) -> bool:
    return not batch.get("contains_mm_inputs") and can_replay(runner, **batch)
