"""What a small configuration needs that no rule gives."""

import copy
from typing import Any

from transformers import ResNetConfig

MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16}
ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
IMAGE_TOKEN = 3
QUERIES = {"image_token_index": IMAGE_TOKEN, "num_query_tokens": 2}
VOCABULARY_MAP = {"vocabulary_map": {"<image>": IMAGE_TOKEN}}
LARGE_WEIGHTS = {"initializer_range": 0.1}  # With the default, a wrong mask would hardly show.
VQ_GAN = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1}
GRANITE_SPEECH = {"encoder_config.dim_head": 16, "encoder_config.context_size": 16}
VIBEVOICE = {"num_filters": 2, "depths": [1] * 7}
XCODEC2 = {"quantization_dim": 128, "encoder_hidden_size": 2}
# In place of a backbone of timm's, which never calls pagewarp, or of Swin, which is refused.
RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 16, 24, 32]}
RESNET |= {"depths": [1] * 4, "layer_type": "basic", "out_indices": [2, 3, 4]}
GEMMA3N_VISION = ResNetConfig(
    **RESNET, hidden_size=32, vocab_size=8, vocab_offset=160, rms_norm_eps=1e-6
)

# The later members of the SAM family see 64 x 64 pixels as 4 x 4 patches.
SAM_VISION = {"output_channels": 64, "num_pos_feats": 32, "global_attn_indexes": [1]}
SAM_VISION |= {"window_size": 2, "scale": 1}
PROMPTS = {"prompt_encoder_config.image_size": 64, "prompt_encoder_config.patch_size": 16}
FEATURES = {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]}
HIERA = {
    "model_type": "sam2_hiera_det_model",
    "hidden_size": 16,
    "image_size": [64, 64],
    "blocks_per_stage": [1, 1, 2, 1],
    "embed_dim_per_stage": [16, 32, 64, 128],
    "window_size_per_stage": [8, 4, 2, 2],
    "global_attention_blocks": [3],
    "initializer_range": 0.1,
}
SAM2_VISION = FEATURES | {"backbone_config": HIERA, "backbone_channel_list": [128, 64, 32, 16]}
SAM2 = PROMPTS | {f"vision_config.{name}": value for name, value in SAM2_VISION.items()}
SAM3 = PROMPTS | {
    "vision_config.backbone_feature_sizes": FEATURES["backbone_feature_sizes"],
    "vision_config.backbone_config.image_size": 64,
    "vision_config.backbone_config.patch_size": 16,
    "vision_config.backbone_config.window_size": 2,
    "vision_config.backbone_config.global_attn_indexes": [1],
}
TRACKER = {"image_size": 64, "memory_attention_rope_feat_sizes": [4, 4]}
TRACKER |= {"memory_attention_num_attention_heads": 1, "memory_attention_num_layers": 2}

# By the type of a model or of one of its parts. A dot leads into a part.
OVERRIDES: dict[str, dict[str, Any]] = {
    "align": {"projection_dim": 64},
    "align_vision_model": {"width_coefficient": 0.25, "depth_coefficient": 0.1, "hidden_dim": 320}
    | {"out_channels": [16, 24, 40, 80, 112, 192, 256], "num_block_repeats": [1] * 7},
    "apertus1p5": {"image_token_offset": 100, "audio_token_offset": 116},
    "apertus1p5_vision_tokenizer": VQ_GAN | {"codebook_size": 16},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "blip-2": QUERIES,
    "blt": {"num_hidden_layers": 2, "local_attention_window_len": 4, "patch_size": 4},
    "blt_global_transformer": {"hidden_size": 128, "head_dim": 32},
    "blt_local_decoder": {"hidden_size_global": 128},
    "blt_local_encoder": {"hidden_size_global": 128},
    "chameleon": VOCABULARY_MAP,
    "clap_audio_model": {"patch_size": 4, "patch_embeds_hidden_size": 8, "depths": [1] * 4}
    | {"num_attention_heads": [1, 2, 2, 4]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROTARY}},
    "conditional_detr": {"backbone_config": RESNET},
    "dac": {"decoder_hidden_size": 64, "encoder_hidden_size": 4},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "dense"]},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 3},
        "index_topk": 2,
        "num_key_value_heads": 1,
        "o_groups": 2,
    },
    "deformable_detr": {"backbone_config": RESNET},
    "depth_pro": {"patch_size": 32, "intermediate_hook_ids": [1, 0], "merge_padding_value": 0}
    | {"scaled_images_feature_dims": [16] * 3, "intermediate_feature_dims": [16] * 2},
    "detr": {"backbone_config": RESNET},
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2}
    | {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "conv_output_size": 1024},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 32}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16},
    "edgetam": PROMPTS
    | {"vision_config": SAM2_VISION | {"model_type": "sam2_vision_model", "fpn_hidden_size": 64}},
    "edgetam_video": SAM2
    | TRACKER
    | {"memory_attention_rope_k_sizes": [2, 2]}
    | {"perceiver_resampler_num_latents": 4, "perceiver_resampler_num_latents_2d": 4}
    | {"perceiver_resampler_hidden_size": 64, "perceiver_resampler_attention_head_dim": 32},
    "emu3": VOCABULARY_MAP,
    "emu3_vqgan": VQ_GAN | {"hidden_size": 32, "attn_resolutions": [1]},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "evolla": {"aligner_num_add_layers": 1, "resampler_depth": 1, "resampler_num_latents": 4},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "fast_vlm": {"vision_config": RESNET | {"hidden_size": 32}},
    "florence_vision": {"embed_dim": [16, 32, 64, 64], "depths": [1] * 4, "window_size": 3}
    | {"num_heads": [1, 2, 4, 4], "num_groups": [1, 2, 4, 4]},
    "fun_asr_nano": {"adaptor_config.intermediate_size": 16},
    "fun_asr_nano_encoder": {"num_timestamp_prediction_layers": 1, "num_stacked_frames": 1},
    "gemma3n_audio": {"sscp_conv_channel_size": [8, 8]},
    "glm5_next_text": {"qk_rope_head_dim": 0, "head_dim": 0},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"}
    | {"spatial_target_layers": [1] * 4, "image_grid_pinpoints": [[32, 32]]},
    "granite_speech": GRANITE_SPEECH,
    "granite_speech_plus": GRANITE_SPEECH,
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"]},
    "grounding-dino": {"backbone_config": RESNET},
    "hrm_text": {"H_cycles": 1, "L_cycles": 1, "num_hidden_layers": 4},
    "hunyuan_vl_text": {"rope_parameters": ROTARY},
    "hy_v4_vl_text": {"qk_rope_head_dim": 64, "head_dim": 64},
    "inkling_vision": {"n_layers": 6},
    "instructblip": QUERIES,
    "instructblipvideo": QUERIES | {"video_token_index": IMAGE_TOKEN},
    "janus_vqgan": VQ_GAN,
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "index_pool_size": 8}
    | {"index_num_heads": 1},
    "kosmos-2": {"latent_query_num": 2},
    "kosmos_2_text_model": {"layers": 2},
    "kyutai_speech_to_text": {"num_codebooks": 2, "audio_pad_token_id": 0},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_vision_model": {"intermediate_size": 256, "projector_input_dim": 64}
    | {"projector_output_dim": 64, "vision_output_dim": 64},
    "lw_detr": {"projector_scale_factors": [1.0], "group_detr": 1, "num_feature_levels": 1}
    | {"projector_in_channels": [64]},
    "lw_detr_vit": {"image_size": 64, "num_windows": 4, "window_block_indices": [0]}
    | {"out_indices": [1, 2]},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 48},
    "minicpm_ocr_vision": {"insert_layer_id": 0},
    "minicpmv4_6_vision": {"insert_layer_id": 0},
    "minicpmv4_7_vision": {"insert_layer_id": 0},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"]}
    | {"num_key_value_heads": 2, "index_n_heads": 2, "rotary_dim": 8},
    "mistral4": {"head_dim": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "num_global_layers": 1},
    "mm-grounding-dino": {"backbone_config": RESNET},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "moonshine_streaming_encoder": {"sliding_windows": [[4, 2], [4, 0]]},
    "muse_glimmer_assistant": {"target_layer_ids": [1]},
    "muse_glimmer_vision": LARGE_WEIGHTS,
    "muse_spark_vision": LARGE_WEIGHTS,
    # Its eager attention inverts the mask, so it is finite only if each query has a hidden key.
    "nemotron_asr_streaming_encoder": {"default_num_lookahead_tokens": 0},
    "neucodec": XCODEC2,
    "omdet-turbo": {"backbone_config": RESNET, "encoder_in_channels": [16, 24, 32]}
    | {"apply_layernorm_after_vision_backbone": False, "vision_features_channels": [64] * 3}
    | {"text_projection_in_dim": 32, "text_projection_out_dim": 32, "decoder_num_layers": 2}
    | {"class_embed_dim": 32, "text_config.hidden_size": 32},
    "patchtsmixer": {"self_attn": True, "self_attn_heads": 4},
    "pe_video_encoder": {"vision_config": ResNetConfig(**RESNET, num_labels=16)},
    "perception_lm": {"vision_config": RESNET | {"model_args": {"embed_dim": 32}}},
    "phi4_multimodal_audio": {"num_blocks": 2, "nemo_conv_channels": 16}
    | {"ext_pw_out_channel": 64, "depthwise_separable_out_channel": 64},
    "phimoe": {
        "router_jitter_noise": 1e3
    },  # Its router then has no threshold for a logit to cross.
    "pi0": {"chunk_size": 4},
    "pi05": {"chunk_size": 4},
    "pp_ocrv5_mobile_rec": LARGE_WEIGHTS,
    "pp_ocrv5_server_rec": LARGE_WEIGHTS,
    "pp_ocrv6_small_rec": LARGE_WEIGHTS,
    "qwen3_asr_encoder": {"n_window": 50, "n_window_infer": 200, "num_mel_bins": 64},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 64},
    "sam2": SAM2,
    "sam2_video": SAM2 | TRACKER,
    "sam3_lite_text_text_model": {"num_hidden_layers": 4, "layer_scale_init_value": 1.0},
    "sam3_tracker": SAM3,
    "sam3_tracker_video": SAM3 | TRACKER,
    "sam_hq_mask_decoder": {"vit_dim": 64},
    "sam_hq_prompt_encoder": {"image_embedding_size": 4},
    "sam_hq_vision_model": SAM_VISION,
    "sam_prompt_encoder": {"image_embedding_size": 4},
    "sam_vision_model": SAM_VISION,
    "step3p5": {"sliding_window": 4},
    "t5gemma2_encoder": {"text_config.dropout_rate": 0.0, "mm_tokens_per_image": 4},
    "vibevoice_acoustic_tokenizer": VIBEVOICE,
    "vibevoice_acoustic_tokenizer_decoder": VIBEVOICE,
    "vibevoice_acoustic_tokenizer_encoder": VIBEVOICE,
    "wavtokenizer_encoder": {"codebook_dim": 64, "codebook_size": 16},
    "weathernext2": {"mesh_splits": 1, "attention_bandwidth": 14, "num_grid_to_mesh_edges": 20}
    | {"grid_latitudes": 3, "grid_longitudes": 4},
    "xcodec2": XCODEC2,
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid"] * 2, "attention_hidden_size": 128}
    | {"attention_head_dim": 32},
    "zamba2": {"hybrid_layer_ids": [1], "mamba_headdim": 16, "attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}


def overridden(options: dict[str, Any]) -> dict[str, Any]:
    options = copy.deepcopy(options)
    for path, value in OVERRIDES.get(options.get("model_type", ""), {}).items():
        *parts, name = path.split(".")
        owner = options
        for part in parts:
            owner = owner[part]
        owner[name] = copy.deepcopy(value)
    return options
