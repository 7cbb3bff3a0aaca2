"""Inputs for the architectures that take none of the usual ones, or would skip attention on them.

An input named `call` runs in place of the model, and gets the model and the other inputs.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from inputs import FRAMES, ROWS, TOKENS, Inputs, noise, paddings, through, token_ids
from overrides import IMAGE_TOKEN

WIDTH = 64
GRIDS = torch.tensor([[1, 4, 4], [1, 4, 8]])  # Two images, of 48 patches together.


class Unpadded(Tensor):
    """A mask of ones, which `padded_variants` replaces."""

    __torch_function__ = torch._C._disabled_torch_function_impl


def _real(length: int, *more: int, dtype: torch.dtype = torch.long) -> Tensor:
    return torch.ones(ROWS, length, *more, dtype=dtype).as_subclass(Unpadded)


def padded_variants(inputs: Inputs) -> Iterator[tuple[str, Inputs]]:
    variants: dict[str, Inputs] = {}
    for name, mask in inputs.items():
        for case, real in paddings(mask.shape[1]) if isinstance(mask, Unpadded) else ():
            padded = mask * real[(..., *[None] * (mask.ndim - 2))].to(mask.dtype)
            variants.setdefault(case, dict(inputs))[name] = padded
    yield from variants.items()


def _text(token: int | None = None, count: int = 0) -> Inputs:
    """`token` stands for an image or a sound, at places that are never padding."""
    ids = token_ids()
    if token is not None:
        ids[:, 4 : 4 + count] = token
    return {"input_ids": ids, "attention_mask": _real(TOKENS)}


def _image(side: int = 32) -> Inputs:
    return {"pixel_values": noise(ROWS, 3, side, side)}


def _strip_of_patches() -> Inputs:
    return {"pixel_values": noise(1, 3, 8, 48 * 8), "target_sizes": GRIDS[:, 1:].int()}


def _padded_image(side: int) -> Inputs:
    return _image(side) | {"pixel_mask": _real(side, side)}


def _features(bins: int, frames: int = FRAMES) -> Inputs:
    return {"input_features": noise(ROWS, frames, bins), "input_features_mask": _real(frames)}


def _spectrum(bins: int, frames: int = FRAMES) -> Inputs:
    return _features(bins, frames) | {"input_features": noise(ROWS, bins, frames)}


def _speech() -> Inputs:
    return {"input_features": noise(ROWS, FRAMES, 80), "attention_mask": _real(FRAMES)}


def _video() -> Inputs:
    frames = noise(ROWS, TOKENS, 3, 32, 32)
    return {"pixel_values_videos": frames, "padding_mask_videos": _real(TOKENS)}


def _video_with_sound() -> Inputs:
    return _video() | {"input_values": noise(ROWS, 1, 1920 * TOKENS)}


def _points(side: int) -> Inputs:
    points = noise(ROWS, 1, 2, 2).sigmoid() * side
    return _image(side) | {"input_points": points, "input_labels": torch.ones(ROWS, 1, 2).long()}


def _series(config: PreTrainedConfig) -> Inputs:
    past, future = config.context_length + max(config.lags_sequence), config.prediction_length
    return {
        "past_values": noise(ROWS, past),
        "past_time_features": noise(ROWS, past, 0),
        "past_observed_mask": torch.ones(ROWS, past),
        "future_values": noise(ROWS, future),
        "future_time_features": noise(ROWS, future, 0),
    }


def _episodes(config: PreTrainedConfig) -> Inputs:
    def steps_that_are_real(model: PreTrainedModel, real: Tensor, **inputs: Any) -> list[Tensor]:
        output = model(**inputs, attention_mask=real)
        return [x[real.bool()] for x in (output.state_preds, output.action_preds)]

    return {
        "call": steps_that_are_real,
        "states": noise(ROWS, TOKENS, config.state_dim),
        "actions": noise(ROWS, TOKENS, config.act_dim),
        "returns_to_go": noise(ROWS, TOKENS, 1),
        "timesteps": torch.arange(TOKENS).expand(ROWS, -1),
        "real": _real(TOKENS),
    }


def _robot(config: PreTrainedConfig) -> Inputs:
    return _text(config.vlm_config.image_token_id, 2) | {
        "pixel_values": noise(ROWS, 1, 3, 32, 32),
        "pixel_attention_mask": torch.ones(ROWS, 1, dtype=torch.bool),
        "action_embeds": noise(ROWS, config.chunk_size + 1, WIDTH),
    }


def _weather(config: PreTrainedConfig) -> Inputs:
    spatial, band = config.num_node_spatial_features, config.attention_bandwidth
    grid = config.num_grid_input_channels - spatial, config.grid_latitudes, config.grid_longitudes
    nodes = config.num_mesh_nodes

    def on_a_random_mesh(model: PreTrainedModel, places: Tensor, **inputs: Any) -> Any:
        """A new model has all of its nodes in one place, where they would be alike."""
        model.geometry.mesh_spatial_features.copy_(places)
        return model(**inputs)

    return {
        "call": on_a_random_mesh,
        "places": noise(nodes, spatial),
        "grid_features": noise(ROWS, *grid),
        "global_features": noise(ROWS, config.num_mesh_input_channels - spatial),
        "noise": noise(ROWS, config.noise_channels),
        "attention_mask": noise(nodes // band, 1, band, 3 * band) > 0,
    }


def _draft(model: PreTrainedModel, real: Tensor, **inputs: Any) -> Any:
    cache = transformers.cache_utils.DFlashCache(config=model.config)
    cache.set_previous_accepted_tokens(TOKENS)
    real = torch.nn.functional.pad(real, (0, inputs["noise_embeds"].shape[1]), value=1)
    return model(**inputs, attention_mask=real, cache=cache)


def _track(model: PreTrainedModel, video: Tensor, point: Tensor) -> list[Any]:
    """Later frames attend to the memory of earlier ones."""
    name = type(model).__name__.replace("Model", "InferenceSession")
    devices = [model.device] * 3
    session = getattr(sys.modules[model.__module__], name)(video, 64, 64, *devices, model.dtype)
    prompt = {"point_coords": point, "point_labels": torch.ones_like(point[..., 0]).int()}
    session.add_point_inputs(session.obj_id_to_idx(1), 0, prompt)
    session.obj_with_new_inputs = [1]
    forward = inspect.unwrap(type(model).forward)  # It would run without gradients.
    return [dict(forward(model, session, frame)) for frame in range(len(video))]


def _tracking(_: PreTrainedConfig) -> Inputs:
    return {"call": _track, "video": noise(3, 3, 64, 64), "point": torch.full((1, 1, 1, 2), 20.0)}


def _unquantised(_: PreTrainedConfig) -> Inputs:
    """Only codes would show this part's attention, and no gradient reaches it through them."""
    return through("semantic_model", input_values=noise(ROWS, 3840))


def _omdet(_: PreTrainedConfig) -> Inputs:
    def afresh(model: PreTrainedModel, **inputs: Any) -> Any:
        """It would not encode a text a second time."""
        for name in "language_cache_class", "language_cache_prompt":
            setattr(model, name, type(getattr(model, name))(ROWS))
        return model(**inputs)

    texts = {f"{kind}_{name}": x for kind in ("classes", "tasks") for name, x in _text().items()}
    return _image(64) | texts | {"call": afresh, "classes_structure": torch.ones(ROWS).long()}


def _music(config: PreTrainedConfig) -> Inputs:
    ids = token_ids().repeat_interleave(config.num_codebooks, 0)
    prompt = {"encoder_hidden_states": noise(ROWS, 7, WIDTH), "encoder_attention_mask": _real(7)}
    return _text() | prompt | {"input_ids": ids}


def _after_the_prompt(model: PreTrainedModel, **inputs: Any) -> Tensor:
    return model(**inputs).last_hidden_state[:, -TOKENS:]


def _phrases(_: PreTrainedConfig) -> Inputs:
    """Grounding DINO gives BERT a boolean mask, which eager attention would add as 0 and 1."""

    def additive(bert: PreTrainedModel, args: tuple[Any, ...]) -> tuple[Any, ...]:
        ids, visible, *others = args
        return ids, visible.to(bert.dtype).log(), *others

    def with_a_true_mask(model: PreTrainedModel, **inputs: Any) -> Any:
        if model.config._attn_implementation != "eager":
            return model(**inputs)
        with model.text_backbone.register_forward_pre_hook(additive):
            return model(**inputs)

    inputs = _text() | _image(64) | {"call": with_a_true_mask}
    inputs["input_ids"][:, [0, 4, 8, 10]] = 102  # It ends a phrase.
    return inputs


def _read_a_line(model: PreTrainedModel) -> Any:
    """Without the backbone, whose random weights would make all positions alike."""
    encoder = model.head.encoder
    channels = next(encoder.conv_block[0].parameters()).shape[1]
    return encoder(noise(ROWS, channels, 1, TOKENS).to(model.device, model.dtype))


# Several types may share one, with spaces between them.
_RECIPES: dict[str, Callable[[Any], Inputs]] = {
    "blt": lambda _: _text() | {"patch_lengths": torch.tensor([[1, 3, 2, 4, 2]] * ROWS)},
    "clap": lambda _: _text() | {"input_features": noise(ROWS, 1, FRAMES, 64)},
    "conditional_detr deformable_detr detr": lambda _: _padded_image(128),
    "decision_transformer": _episodes,
    "depth_pro": lambda _: _image(128),
    "edgetam sam2 sam3_tracker": lambda _: _points(64),
    "edgetam_video sam2_video sam3_tracker_video": _tracking,
    "evolla": lambda _: (
        _text() | {"protein_input_ids": token_ids(), "protein_attention_mask": _real(TOKENS)}
    ),
    "fun_asr_nano_encoder": lambda _: _features(80),
    "grounding-dino mm-grounding-dino": _phrases,
    "higgs_audio_v2_tokenizer xcodec": _unquantised,
    "informer time_series_transformer": _series,
    "inkling2_vision": lambda _: {"pixel_values": noise(48, 1, 16, 16, 3), "image_grid_thw": GRIDS},
    "kosmos-2": lambda _: (
        _text()
        | _image()
        | {"image_embeds_position_mask": _text(IMAGE_TOKEN, 2)["input_ids"] == IMAGE_TOKEN}
    ),
    "kyutai_speech_to_text": lambda _: (
        _text() | {"input_ids": token_ids()[..., None].repeat(1, 1, 3)}
    ),
    "liquid_codec liquid_codec_encoder": lambda _: _spectrum(1923),
    "liquid_codec_decoder": lambda _: {"latents": noise(ROWS, 48, 3)},
    "lw_detr": lambda _: _padded_image(64),
    "mimi_decoder": lambda _: {"latents": noise(ROWS, WIDTH, 4)},
    "minicpm_ocr_vision minicpmv4_7_vision": lambda _: _strip_of_patches(),
    "muse_glimmer_assistant": lambda _: {
        "call": _draft,
        "noise_embeds": noise(ROWS, 4, WIDTH),
        "context_hidden_states": noise(ROWS, TOKENS, WIDTH),
        "real": _real(TOKENS),
    },
    "muse_glimmer_vision muse_spark_vision": lambda _: {
        "pixel_values": noise(48, 2 * 3 * 8 * 8),
        "grid_thw": GRIDS,
    },
    "musicgen_decoder": _music,
    "musicgen_melody_decoder": lambda config: _music(config) | {"call": _after_the_prompt},
    "neucodec xcodec2": lambda _: _features(160, 12) | {"input_values": noise(ROWS, 1, 3840)},
    "nemotron3_5_asr nemotron_asr_streaming": lambda _: (
        _speech() | {"decoder_input_ids": token_ids()}
    ),
    "nemotron_asr_streaming_encoder": lambda _: _speech(),
    "omdet-turbo": _omdet,
    "pe_audio_video": lambda _: _text() | _video_with_sound(),
    "pe_audio_video_encoder": lambda _: _video_with_sound(),
    "pe_video": lambda _: _text() | _video(),
    "pe_video_encoder": lambda _: _video(),
    "pi0": _robot,
    "pi05": lambda config: _robot(config) | {"timestep_embeds": noise(ROWS, WIDTH)},
    "pp_ocrv5_mobile_rec pp_ocrv5_server_rec pp_ocrv6_small_rec": lambda _: {"call": _read_a_line},
    "pocket_tts_audio_tokenizer_decoder": lambda _: {"latents": noise(ROWS, WIDTH, 2)},
    "qwen3_asr_encoder": lambda _: _spectrum(64, 300),
    "sam sam_hq": lambda _: _points(32),
    "sam3_video": lambda _: through("detector_model", **_text(), **_image()),
    "udop": lambda _: (
        _text()
        | _image()
        | {"bbox": noise(ROWS, TOKENS, 4).sigmoid(), "decoder_input_ids": token_ids()}
    ),
    "voxtral_realtime": lambda _: _text() | {"input_features": noise(ROWS, 128, 8 * TOKENS)},
    "voxtral_realtime_text": lambda _: _text() | {"t_cond": noise(1, 1, WIDTH)},
    "weathernext2": _weather,
}
RECIPES = {name: recipe for names, recipe in _RECIPES.items() for name in names.split()}


MOLMO = {
    "images": through("vision_tower", pixel_values=noise(1, 729, 192)),
    "pooling": through(
        "multi_modal_projector",
        image_features=noise(1, 16, 2 * WIDTH),
        pooled_patches_idx=torch.arange(-2, 16).clamp(min=-1).view(2, 9),
    ),
}
OMNI = {
    "sound": through(
        "get_audio_features",
        input_features=noise(2, 128, 32),
        feature_attention_mask=(torch.arange(32) < torch.tensor([[32], [20]])).long(),
    )
}
# More cases, for parts that neither the model's inputs nor the usual ones of a tower reach.
PARTS: dict[str, dict[str, Inputs]] = {
    "dots3_note": {
        "sound": through(
            "get_audio_features",
            input_features=noise(ROWS, 128, FRAMES),
            chunk_sample_lengths=torch.tensor([FRAMES, 48, 24]) * 160,
        ),
    },
    "emu3": {"images": through("vqmodel.encoder", pixel_values=noise(1, 4, 3, 8, 8))},
    # Its first stage then has heads of 576 columns.
    "florence2": {"images": through("get_image_features", **_image(96))},
    "fun_asr_nano": {"sound": through("get_audio_features", **_features(80))},
    "granite4_vision": {
        "images": through(
            "get_image_features",
            pixel_values=noise(1, 2, 3, 32, 32),
            image_sizes=torch.tensor([[32, 32]]),
        )
    },
    "granite_speech": {"sound": through("get_audio_features", input_features=noise(ROWS, 30, 160))},
    "deepseek_ocr2": {
        "images": through(
            "vision_tower.vision_encoder", inputs_embeds=noise(ROWS, 8, WIDTH), num_patches=4
        )
    },
    "llama4": {"images": through("vision_model", **_image())},
    "minicpmv4_6": {"images": through("vision_tower", **_strip_of_patches())},
    "mllama": {
        "images": through(
            "vision_model",
            pixel_values=noise(1, 1, 4, 3, 32, 32),
            aspect_ratio_ids=torch.tensor([[2]]),
            aspect_ratio_mask=torch.tensor([[[1, 1, 0, 0]]]),
        )
    },
    "molmo2": MOLMO,
    "molmo3": MOLMO,
    "phi4_multimodal": {
        "images": through("embed_tokens_extend.image_embed.img_processor", **_image()),
        "sound": through(
            "embed_tokens_extend.audio_embed.encoder",
            hidden_states=noise(ROWS, FRAMES, 80),
            mask=None,
        ),
    },
    "qwen2_5_omni_thinker": OMNI,
    "qwen3_omni_moe_thinker": OMNI,
    "unlimited_ocr": {
        "images": through("vision_tower.vision_encoder", patch_embeds=noise(ROWS, WIDTH, 4, 4))
    },
    "xcodec2": {"decoder": through("decode", latents=noise(ROWS, 128, TOKENS))},
}
PARTS |= {"granite_speech_plus": PARTS["granite_speech"], "neucodec": PARTS["xcodec2"]}
