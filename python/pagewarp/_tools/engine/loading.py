"""Loads a model from the Hugging Face hub or a folder, and refuses one that would run wrongly."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import quantization_config

import pagewarp.integrations.transformers  # noqa: F401  (Registers the experts.)
from pagewarp._tools.engine import attention
from pagewarp._tools.memory import free_bytes, gibibytes
from pagewarp._tools.messages import Refusal

# In a step the requests lie end to end, so any layer but attention that looks at other tokens, and
# any mask that a model does not pass as an argument, would give wrong text without an error.
# Nothing in transformers tells of those. Hence a list, each of which is tested.
MODEL_TYPES = (
    "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gpt_oss", "granite", "llama", "mistral",
    "mixtral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
)  # fmt: skip
_EXPERT_WIDTHS = {
    "gpt_oss": ("hidden_size", "intermediate_size"),
    "mixtral": ("hidden_size", "intermediate_size"),
    "qwen3_moe": ("hidden_size", "moe_intermediate_size"),
}
# transformers divides by these, or loops over them, unchecked. GPT-2 has names of its own.
_MOST = {
    **dict.fromkeys(("num_hidden_layers", "n_layer"), 2**12),
    **dict.fromkeys(("num_attention_heads", "n_head", "num_key_value_heads"), 2**16),
    **dict.fromkeys(("hidden_size", "n_embd", "head_dim", "vocab_size"), 2**31),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), 2**63),
}
_SUPPORTED = f"The supported types are {', '.join(MODEL_TYPES)}"


def load_config(name: str) -> Any:
    if Path(name).is_dir():
        if not Path(name, "config.json").is_file():
            raise Refusal(f"the folder {name} has no config.json")
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name).exists():
        raise Refusal(f"{name} is not a folder")
    # transformers would advise an upgrade, or running the model's own code.
    settings, _ = _load(transformers.PreTrainedConfig.get_config_dict, name)
    if (kind := settings.get("model_type")) and str(kind) not in transformers.CONFIG_MAPPING:
        raise Refusal(f"{name} is not supported: its type is {kind}. {_SUPPORTED}")
    if kind in MODEL_TYPES:
        _check_sizes(name, settings)
    config = _load(transformers.AutoConfig.from_pretrained, name)
    if reason := _why_unsupported(config):
        raise Refusal(f"{name} is not supported: {reason}")
    return config


def load_tokenizer(name: str) -> Any:
    tokenizer = _load(transformers.AutoTokenizer.from_pretrained, name)
    # Without the files, transformers makes one that knows only its special tokens.
    if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():
        raise Refusal(f"{name} has no tokenizer files")
    return tokenizer


def load_model(name: str, config: Any, device: str, dtype: torch.dtype) -> Any:
    _check_room(name, config, device, dtype)
    options = {}
    if Path(name, "generation_config.json").exists():  # transformers passes over a damaged one.
        options["generation_config"] = _load(transformers.GenerationConfig.from_pretrained, name)
    if _quantisation(config) == "mxfp4":  # As gpt-oss is published.
        mxfp4: Any = quantization_config.Mxfp4Config
        options["quantization_config"] = mxfp4(dequantize=True)
    config.output_router_logits = False  # They feed a training loss, which cannot be captured.
    model, report = _load(
        transformers.AutoModelForCausalLM.from_pretrained,
        name,
        config=config,
        dtype=dtype,
        experts_implementation="pagewarp",
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # To name them here.
        **options,
    )
    # transformers fills these with random numbers.
    if bad := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise Refusal(
            f"{name} has weights that are missing or of the wrong shape, such as {bad[0]}"
        )
    # Some releases unpack MXFP4 to bfloat16 whatever was asked. Buffers must keep their precision.
    for weight in model.parameters():
        weight.data = weight.data.to(device, dtype)
    return model.to(device)


def stop_tokens(model: Any) -> frozenset[int]:
    given = model.generation_config.eos_token_id
    if isinstance(given, list):
        ids = [int(x) if isinstance(x, float) and x.is_integer() else x for x in given]
    else:
        ids = [] if given is None else [given]
    if any(type(token) is not int for token in ids):
        raise Refusal(
            f"the model's eos_token_id is {json.dumps(given)}; "
            "expected an integer or a list of integers"
        )
    return frozenset(ids)


def _check_sizes(name: str, settings: dict[str, Any]) -> None:
    for key, most in _MOST.items():
        size = settings.get(key)
        if size is not None and not (type(size) is int and 1 <= size <= most):
            expected = f"expected an integer from 1 to {most}"
            raise Refusal(f"{name} is not supported: its {key} is {json.dumps(size)}; {expected}")


def _check_room(name: str, config: Any, device: str, dtype: torch.dtype) -> None:
    def outline(_: str, **options: Any) -> Any:
        models: Any = transformers.AutoModelForCausalLM
        with torch.device("meta"):
            return models.from_config(copy.deepcopy(config), **options)

    needed = _load(outline, name).num_parameters() * dtype.itemsize
    if needed > (free := free_bytes(device)):
        raise Refusal(
            f"the weights of {name} need {gibibytes(needed)}, "
            f"and the free memory is {gibibytes(free)}"
        )


def _load(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader(name, trust_remote_code=False, **options)
    except Exception as error:  # The hub client and each file format have types of their own.
        raise Refusal(f"cannot load {name}: {error}") from error


def _quantisation(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    return str(settings.get("quant_method", "an unnamed method")) if settings else None


def _why_unsupported(config: Any) -> str | None:
    if config.model_type not in MODEL_TYPES:
        return f"its type is {config.model_type}{_obstacle(config)}. {_SUPPORTED}"
    for option in "add_cross_attention", "use_bidirectional_attention":
        if getattr(config, option, False):
            return f"it sets {option}"
    if not getattr(config, "is_causal", True):
        return "it sets is_causal to false"
    if (method := _quantisation(config)) not in (None, "mxfp4"):
        return f"its weights are quantised with {method}"
    if (dim := attention.head_dim(config)) % 8 or dim > 512:
        return f"its head dimension is {dim}; expected a multiple of 8 up to 512"
    heads, kv_heads = config.num_attention_heads, attention.kv_heads(config)
    if heads % kv_heads:
        return f"its num_key_value_heads is {kv_heads}; expected a divisor of its {heads} heads"
    window = getattr(config, "sliding_window", None) or 0
    if type(window) is not int or window < 0:
        return f"its sliding_window is {json.dumps(window)}; expected a positive integer or null"
    if config.model_type in _EXPERT_WIDTHS:
        experts, chosen = getattr(config, "num_local_experts", 0), config.num_experts_per_tok
        if experts and not 1 <= chosen <= experts:
            return f"its num_experts_per_tok is {chosen}; expected from 1 to its {experts} experts"
    for option in _EXPERT_WIDTHS.get(config.model_type, ()):
        if (width := getattr(config, option)) % 8:
            return f"its {option} is {width}; expected a multiple of 8 for its experts"
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in rope, *rope.values():  # One for the model, or one for each kind of layer.
        kind = settings.get("rope_type") if isinstance(settings, dict) else None
        if kind in ("dynamic", "longrope"):
            return f"its rope_type is {kind}, whose frequencies follow a batch's longest request"
    return None


def _obstacle(config: Any) -> str:
    """What rules out an unlisted type, where its settings show that."""
    settings = config.get_text_config().to_dict()
    if config.is_encoder_decoder:
        return ", an encoder-decoder"
    if settings.get("alibi") or config.model_type in ("bloom", "mpt"):
        return ", which uses ALiBi"
    if any(key.startswith(("mamba_", "linear_", "conv_")) for key in settings):
        return ", which has state-space, linear or convolution layers"
    return ""
