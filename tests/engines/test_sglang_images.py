"""Gemma 3's image ranges, through SGLang's scheduler."""

from unittest.mock import patch

import pytest
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalProcessorOutput

import image_models
import tiny_models
from image_models import Prompt
from pagewarp.integrations import _image_ranges
from pagewarp.integrations.sglang import images
from pagewarp.integrations.sglang import layer as calls
from sglang_graphs import GRAPHS, capture_decode, capture_prefill
from sglang_on_cpu import forked, generate, start

# Chunks of 48 cut no image. The last prompt has the first's cached tokens, up to inside an image.
PROMPTS = [
    Prompt.of(22, "cat", 12, "dog", 3),
    Prompt.of(5),
    Prompt.of(22, "cat", 4),
]
CASES = {
    "packed": "--page-size 1",
    "mixed": "--page-size 16 --enable-mixed-chunk",
}


def as_inputs(prompt):
    """What SGLang's processor makes of its images."""
    if not prompt.images:
        return None
    items = [
        MultimodalDataItem(modality=Modality.IMAGE, feature=pixels[None], offsets=[span])
        for pixels, span in zip(prompt.pixels, prompt.spans, strict=True)
    ]
    return MultimodalProcessorOutput(
        mm_items=items, im_start_id=image_models.BEGIN, im_end_id=image_models.END
    )


def ask(scheduler, prompts, logprobs=True):
    texts, inputs = [prompt.tokens for prompt in prompts], [*map(as_inputs, prompts)]
    return generate(scheduler, texts, 4, logprobs, images=inputs)


def serve(folder, flags, graphs):
    model = image_models.save(folder, hidden_act="quick_gelu")  # SGLang's tower has no other.
    scheduler = start(folder, f"{GRAPHS} --enable-multimodal {flags}")
    captured = [capture(scheduler.tp_worker.model_runner) for capture in graphs]
    mixes = "mixed" in flags  # SGLang mixes no requests that ask for log-probabilities.
    with (
        patch.object(_image_ranges, "Mask", wraps=_image_ranges.Mask) as make,
        patch.object(calls, "append_and_attend", wraps=calls.append_and_attend) as attend,
    ):
        requests, modes = ask(scheduler, PROMPTS, not mixes)
    for prompt, request in zip(PROMPTS, requests, strict=True):
        logprobs = None if mixes else request.logprob.output_token_logprobs_val
        tiny_models.check(prompt.shown_to(model), prompt.tokens, list(request.output_ids), logprobs)
    masked = [call.kwargs for call in attend.call_args_list if call.kwargs["mask"]]
    assert len(masked) == 3 * make.call_count  # The layers.
    assert ("MIXED" in modes) == mixes
    if "--page-size 16" in flags:
        [(first, last)] = PROMPTS[-1].spans
        assert first < requests[-1].cached_tokens < last

    text = Prompt.of(14).tokens
    with patch.object(_image_ranges, "Mask") as make:
        [request], _ = generate(scheduler, [text], 1)
    make.assert_not_called()
    tiny_models.check(
        model, text, list(request.output_ids), request.logprob.output_token_logprobs_val
    )
    assert all(graph.replays for graph in captured)


@pytest.mark.parametrize("case", CASES)
def test_gemma_3_matches_transformers_with_one_mask_for_a_step(case, tmp_path):
    forked(serve, tmp_path, CASES[case], [])


def test_images_stay_out_of_prefill_graphs(tmp_path):
    forked(serve, tmp_path, "--page-size 16", [capture_prefill, capture_decode])


def cut(folder):
    image_models.save(folder)
    scheduler = start(folder, "--enable-multimodal")
    with patch.object(images, "print_warning_once") as warn:
        ask(scheduler, [Prompt.of(30, "cat", 3)])  # The image ends with the chunk.
        warn.assert_not_called()
        ask(scheduler, [Prompt.of(31, "dog", 3)])
    return warn.call_args.args[0]


def test_a_chunk_that_cuts_an_image_is_named_in_the_log(tmp_path):
    assert "ends inside an image" in forked(cut, tmp_path)
