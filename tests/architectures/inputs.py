"""Inputs that an architecture's `forward` may take."""

import inspect
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from overrides import IMAGE_TOKEN
from shrunk import VOCABULARY

ROWS, TOKENS = 3, 11
FRAMES = 64  # Of sound.
Inputs = dict[str, Any]


def _option(config: PreTrainedConfig, names: str, default: int) -> int:
    """The first of these that the configuration or one of its parts has."""
    parts = (part for part in vars(config).values() if isinstance(part, PreTrainedConfig))
    values = (vars(part).get(name) for part in (config, *parts) for name in names.split())
    return next((value for value in values if isinstance(value, int)), default)


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def through(path: str, **inputs: Any) -> Inputs:
    """Inputs of a model's method or part. `call` runs in the model's place, and gets the others."""
    return inputs | {"call": lambda model, **given: attrgetter(path)(model)(**given)}


def token_ids() -> Tensor:
    draw = torch.Generator().manual_seed(1)
    ids = torch.randint(8, VOCABULARY - 1, (ROWS, TOKENS), generator=draw)
    ids[:, 5] = VOCABULARY - 1  # CLIP pools at the end of the text, which is never padding.
    return ids


def _images(config: PreTrainedConfig) -> Iterator[Inputs]:
    side, channels = _option(config, "image_size", 64), _option(config, "num_channels", 3)
    frames, patch = _option(config, "num_frames", 2), _option(config, "patch_size", 8)
    if side <= 256:
        yield {"pixel_values": noise(ROWS, channels, side, side)}
        for name in "pixel_values", "pixel_values_videos":
            yield {name: noise(ROWS, frames, channels, side, side)}
        yield {"pixel_values": noise(ROWS, 1, channels, side, side)}
        yield {"pixel_values": noise(ROWS, channels, 48, 96)}

    # Two images of their own sizes, as rows of patches.
    grids, times = torch.tensor([[1, 4, 4], [1, 4, 8]]), _option(config, "temporal_patch_size", 1)
    flat = noise(48, channels * times * patch**2)
    yield {"hidden_states": flat, "grid_thw": grids}
    for patches in flat, flat.view(48, -1, patch, patch), flat.view(1, 48, -1, patch, patch):
        for name in "grid_thw", "image_grid_thw":
            yield {"pixel_values": patches, name: grids}
    yield {"pixel_values": flat, "grid_thw": grids, "merge_sizes": torch.tensor([1, 1])}

    # The same, padded to one length.
    patches, is_real = (
        noise(2, 36, channels * patch**2),
        torch.arange(36) < torch.tensor([[36], [18]]),
    )
    sizes = {
        "pixel_attention_mask": is_real.long(),
        "spatial_shapes": torch.tensor([[6, 6], [3, 6]]),
    }
    yield {"pixel_values": patches, **sizes}
    places = torch.stack([torch.arange(36) % 6, torch.arange(36) // 6], 1)
    yield {"pixel_values": patches, "pixel_position_ids": places.where(is_real[..., None], -1)}


def _sounds(config: PreTrainedConfig) -> Iterator[Inputs]:
    names = "num_mel_bins input_feat_per_channel feature_size feature_projection_input_dim"
    bins = _option(config, names, 80)
    for features in noise(ROWS, bins, 32), *(noise(ROWS, FRAMES, n) for n in (bins, 128, 320)):
        yield {"input_features": features}
        for length in features.shape[1:]:
            yield {
                "input_features": features,
                "input_features_mask": torch.ones(ROWS, length).long(),
            }
    for shape in (3840,), (1, 3840), (_option(config, "max_length", 1024), bins):
        yield {"input_values": noise(ROWS, *shape)}


def _others(config: PreTrainedConfig) -> Iterator[Inputs]:
    width, length = _option(config, "hidden_size", 64), _option(config, "context_length", 64)
    yield {"past_values": noise(ROWS, length, 1)}
    yield {"past_values": noise(ROWS, 128)}
    padding = (torch.arange(128) < torch.tensor([[0], [32], [70]])).long()
    yield {
        "past_values": noise(ROWS, 128),
        "past_values_padding": padding,
        "freq": torch.zeros(ROWS, 1).long(),
    }
    yield {"query_embeds": noise(ROWS, 5, width), "encoder_hidden_states": noise(ROWS, 7, width)}


def candidates(model: PreTrainedModel) -> Iterator[Inputs]:
    """Arguments to try in turn, the fullest first."""
    ids = token_ids()
    text = {"input_ids": ids, "qformer_input_ids": ids, "decoder_input_ids": ids[:, :7].flip(0)}
    config, taken = model.config, inspect.signature(model.forward).parameters
    text = {name: x for name, x in text.items() if name in taken}
    for other in (*_images(config), *_sounds(config), *_others(config), {}):
        if set(other) <= set(taken) and (text or other):
            yield text | other
    if "pixel_values" in taken and text:  # Some cannot do without images in the text.
        marked = ids.index_fill(1, torch.tensor([3, 4]), IMAGE_TOKEN)
        places = {"image_attention_mask": (torch.arange(TOKENS) > 3).expand(ROWS, -1)[..., None]}
        for image in _images(config):
            for other in image | {"input_ids": marked}, image | places:
                if set(other) <= set(taken):
                    yield text | other
    if "decoder_input_ids" in text and text.keys() > {"decoder_input_ids"}:
        yield {"input_ids": ids}
    if "inputs_embeds" in taken and "input_ids" not in taken:
        yield {"inputs_embeds": noise(ROWS, TOKENS, _option(config, "hidden_size", 64))}


def tower_candidates(model: PreTrainedModel, method: str) -> Iterator[Inputs]:
    """For `get_image_features` or `get_audio_features`, which take no text."""
    taken = inspect.signature(getattr(model, method)).parameters
    for inputs in (_images if "image" in method else _sounds)(model.config):
        if set(inputs) <= set(taken):
            yield through(method, **inputs)


def paddings(length: int = TOKENS) -> Iterator[tuple[str, Tensor]]:
    """[ROWS, length], with 1 for what is real."""
    cases = {
        "padded": [range(TOKENS), range(3, TOKENS), range(TOKENS - 4)],
        "gaps": [range(TOKENS), [0, 1, 4, 5, 6, 8, 9, 10], [1, 2, 4, 5, 9]],
    }
    for name, rows in cases.items():
        real = torch.tensor([[int(i in row) for i in range(TOKENS)] for row in rows])
        yield name, real[:, torch.arange(length) * TOKENS // length]


def padding_masks(inputs: Inputs) -> Iterator[tuple[str, Tensor]]:
    """For the text if there is one, and else for the sound."""
    if "input_ids" in inputs or "inputs_embeds" in inputs:
        yield from paddings()
    elif (sound := inputs.get("input_features", inputs.get("input_values"))) is not None:
        length = sound.shape[1]
        lengths = torch.tensor([[length], [length * 3 // 4], [length // 2]])
        yield "padded", (torch.arange(length) < lengths).long()
