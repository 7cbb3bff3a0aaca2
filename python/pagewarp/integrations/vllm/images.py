"""vLLM's bidirectional ranges (mm_prefix) as the images of a step. Nothing here imports vLLM."""

from collections.abc import Iterable
from typing import Any

from pagewarp.integrations._image_ranges import ImageRange, StepImages


class ImageSteps:
    """vLLM describes a step once for each group of layers. All groups get the same images."""

    def __init__(self) -> None:
        self._last: tuple[object, object, StepImages | None] = None, None, None

    def of(self, common: Any) -> StepImages | None:
        """None for a step in which every query is causal, as in decoding."""
        ranges, offsets = common.mm_req_doc_ranges, common.query_start_loc
        if not (ranges and common.max_query_len > 1 and common.causal and any(ranges.values())):
            return None
        last_ranges, last_offsets, images = self._last
        if ranges is not last_ranges or offsets is not last_offsets:  # Each step has new ones.
            images = _find(common)
            self._last = ranges, offsets, images
        return images


def _find(common: Any) -> StepImages | None:
    """The host's lengths are exact for prompts, and too long only past all ranges."""
    lengths = common.seq_lens_cpu_upper_bound.tolist()
    queries = common.query_start_loc_cpu.diff().tolist()
    ranges = (
        ImageRange(request, first, last + 1)
        for request, spans in common.mm_req_doc_ranges.items()
        for first, last in spans
    )
    cached = [length - count for length, count in zip(lengths, queries, strict=False)]
    ahead = [r for r in ranges if r.looks_ahead(cached[r.request], lengths[r.request])]
    if not ahead:
        return None
    return StepImages(ahead, common.query_start_loc, common.seq_lens, common.max_seq_len)


def check_windows(images: StepImages, layers: Iterable[Any]) -> None:
    """A window always hides what lies behind it, where a layer may ask a range to show it.

    vLLM itself drops the ranges that are longer than the model's window, for the same layers.
    """
    longest = max(each.end - each.begin for each in images.ranges)
    for layer in layers:
        window = layer.sliding_window
        if window is not None and window < longest and not layer.mm_prefix_clamp_sliding_window:
            raise ValueError(
                f"pagewarp does not support an image range of {longest} tokens over a sliding "
                f"window of {window} without mm_prefix_clamp_sliding_window"
            )
