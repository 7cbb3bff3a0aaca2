"""Small mixture-of-experts checkpoints, written as the published ones are."""

import json
from dataclasses import dataclass, replace

import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny_models
from support.experts import Stored, random_layer

HIDDEN, INNER, EXPERTS = 256, 384, 4  # Two ranks then share a block of FP8 scales.
SIZES = tiny_models.SIZES | {
    "hidden_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_experts_per_tok": 2,
    "initializer_range": 0.03,
}
CONFIGS = {
    "qwen3": lambda: transformers.Qwen3MoeConfig(
        **SIZES, head_dim=64, num_experts=EXPERTS, moe_intermediate_size=INNER, norm_topk_prob=True
    ),
    # Kimi K2 has this architecture too.
    "deepseek": lambda: transformers.DeepseekV3Config(
        **SIZES | {"num_key_value_heads": 4},
        first_k_dense_replace=0,
        moe_layer_freq=1,
        moe_intermediate_size=INNER,
        n_routed_experts=EXPERTS,
        n_group=1,
        topk_group=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        q_lora_rank=32,
        rope_parameters=dict(tiny_models.YARN),
    ),
    "gpt-oss": lambda: transformers.GptOssConfig(
        **SIZES | {"intermediate_size": INNER + 32, "max_position_embeddings": 131072},
        num_local_experts=EXPERTS,
    ),
}
_ROUTED = SIZES | {"intermediate_size": INNER, "moe_intermediate_size": INNER}
PARTIAL_CONFIGS = {
    "deepseek_v32": (
        "DeepseekV32ForCausalLM",
        lambda: transformers.DeepseekV32Config(
            **_ROUTED, n_routed_experts=EXPERTS, first_k_dense_replace=0, n_group=1, topk_group=1
        ),
    ),
    "deepseek_v4": (
        "DeepseekV4ForCausalLM",
        lambda: transformers.DeepseekV4Config(
            **_ROUTED, n_routed_experts=EXPERTS, swiglu_limit=10.0
        ),
    ),
    "qwen3_5": (
        "Qwen3_5MoeForCausalLM",
        lambda: transformers.Qwen3_5MoeTextConfig(
            **_ROUTED, num_experts=EXPERTS, layer_types=["full_attention"]
        ),
    ),
}
CHECKPOINTS = [
    ("qwen3", "plain"),
    ("qwen3", "fp8-block"),
    ("deepseek", "fp8-block"),
    ("deepseek", "int4"),
    ("gpt-oss", "mxfp4"),
]
PREFIX = "model.layers.0.mlp.experts"
SUFFIXES = {
    "plain": ("weight",),
    "fp8-block": ("weight", "weight_scale_inv"),
    "mxfp4": ("weight", "scale"),
    "int4": ("weight_packed", "weight_scale"),
}


@dataclass
class Checkpoint:
    model: torch.nn.Module  # In float64, with the values that the stored experts stand for.
    layer: object  # The experts, as a `support.experts.Layer`.


def write(name, format, folder, seed=0):
    """`seed` changes the experts alone."""
    torch.manual_seed(0)
    config = CONFIGS[name]()
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    model.bfloat16().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors = {key: value.clone() for key, value in tensors.items() if not key.startswith(PREFIX)}
    others = {key.rpartition(".")[0] for key, value in tensors.items() if value.dim() == 2}

    experts = model.double().eval().requires_grad_(False).get_submodule(PREFIX)
    sizes = {"experts": EXPERTS, "hidden": HIDDEN, "seed": seed}
    if name == "gpt-oss":
        options = {"activation": "swiglu_oai", "interleaved": True, "bias": torch.bfloat16}
        layer = random_layer("cpu", format, **sizes, **options, inner=INNER + 32, gain=4)
        tensors |= stacked(layer, experts)
    else:
        layer = random_layer("cpu", format, **sizes, inner=INNER)
        experts.gate_up_proj.copy_(layer.gate_up.values())
        experts.down_proj.copy_(layer.down.values())
        tensors |= one_by_one(layer)
    save_file(tensors, folder / "model.safetensors")

    if format != "plain":
        saved = json.loads((folder / "config.json").read_text())
        saved["quantization_config"] = quantization_config(format, sorted(others))
        (folder / "config.json").write_text(json.dumps(saved))
    return Checkpoint(model, layer)


def write_experts_alone(name, format, folder):
    """A model's configuration and its experts. Returns its architecture and those experts."""
    architecture, configure = PARTIAL_CONFIGS[name]
    layer = random_layer("cpu", format, experts=EXPERTS, hidden=HIDDEN, inner=INNER, gain=8)
    if name == "deepseek_v4":
        layer.limit = 10
        tensors = {
            key: value.view(torch.float8_e8m0fnu if key.endswith("scale") else torch.int8)
            for key, value in one_by_one(layer, "layers.0.ffn.experts", ("w1", "w3", "w2")).items()
        }
    else:
        tensors = one_by_one(layer)
    save_file(tensors, folder / "model.safetensors")

    config = configure()
    config.architectures = [architecture]
    with torch.device("meta"):
        modules = transformers.AutoModelForCausalLM.from_config(config).named_modules()
    others = [key for key, module in modules if isinstance(module, torch.nn.Linear)]
    if name == "deepseek_v4":
        shared = "w1", "w3", "down_proj"
        others = [f"model.layers.0.ffn.shared_experts.{matrix}" for matrix in shared]
    config.quantization_config = quantization_config("fp8-block", others)
    config.save_pretrained(folder)
    return architecture, layer


def stacked(layer, module):
    """gpt-oss's tensors. `module` gets their values."""
    tensors = {}
    for name, stored, bias in (
        ("gate_up_proj", layer.gate_up, layer.gate_up_bias),
        ("down_proj", layer.down, layer.down_bias),
    ):
        getattr(module, name).copy_(stored.values().mT)
        getattr(module, f"{name}_bias").copy_(bias)
        tensors[f"{PREFIX}.{name}_bias"] = bias
        if stored.format == "plain":
            tensors[f"{PREFIX}.{name}"] = stored.data.mT.contiguous()
        else:
            tensors[f"{PREFIX}.{name}_blocks"] = stored.data.unflatten(2, (-1, 16))
            tensors[f"{PREFIX}.{name}_scales"] = stored.scale
    return tensors


def one_by_one(layer, prefix=PREFIX, names=("gate_proj", "up_proj", "down_proj")):
    """Three matrices for each expert."""
    tensors = {}
    for n, suffix in enumerate(SUFFIXES[layer.down.format]):
        gate_up, down = ((each.data, each.scale)[n] for each in (layer.gate_up, layer.down))
        for name, stack in zip(names, (*gate_up.chunk(2, 1), down), strict=True):
            for expert, matrix in enumerate(stack):
                tensors[f"{prefix}.{expert}.{name}.{suffix}"] = matrix.clone()
    return tensors


def quantization_config(format, others):
    """Only the experts are quantised."""
    if format == "mxfp4":
        return {"quant_method": "mxfp4"}
    if format == "fp8-block":
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": others,
        }
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": others,
    }


def on(device, layer):
    tensors = {k: v for k, v in vars(layer).items() if isinstance(v, torch.Tensor | Stored)}
    return replace(layer, **{name: value.to(device) for name, value in tensors.items()})


def check_logprobs(model, prompt, tokens, got):
    """`got` is what an engine gave each token of the prompt but the first, and then `tokens`."""
    text = prompt + tokens
    expected = tiny_models.logprobs_after(model, text[:-1])[range(len(text) - 1), text[1:]]
    # Medians, since rounding may send a token to another expert.
    for errors in (torch.tensor(got) - expected).abs().tensor_split([len(prompt) - 1]):
        assert errors.median() < 0.1 * expected[: len(prompt) - 1].std()
