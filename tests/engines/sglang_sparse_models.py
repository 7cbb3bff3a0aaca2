"""Random DeepSeek-V3.2 and GLM-5 models, with an oracle that rounds as SGLang does."""

from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

import tiny_models

TOP = 24
SIZES = tiny_models.SIZES | {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "rms_norm_eps": 1e-6,  # transformers has it in the latent norms, whatever this says.
    "index_topk": TOP,
    "index_n_heads": 16,  # With few heads, the ReLU leaves many scores tied at 0.
    "index_apply_hadamard": False,  # transformers leaves it out, and SGLang's needs a GPU.
    "moe_layer_freq": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "num_nextn_predict_layers": 1,
}
CONFIGS = {
    "deepseek": partial(transformers.DeepseekV32Config, **SIZES, first_k_dense_replace=1),
    "glm": partial(
        transformers.GlmMoeDsaConfig,
        **SIZES | {"num_hidden_layers": 3},
        first_k_dense_replace=2,
        indexer_types=["full", "shared", "full"],
        indexer_rope_interleave=True,
    ),
}


def save(name, folder, **changes):
    """Writes the model to `folder`, and returns it in float64. Its weights fit bfloat16."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        CONFIGS[name](rope_parameters=dict(tiny_models.YARN), **changes),
        attn_implementation="eager",
        experts_implementation="eager",
    )
    model.bfloat16().float().save_pretrained(folder)
    _add_draft_layer(folder / "model.safetensors", model.config)
    for module in model.modules():
        if hasattr(module, "inv_freq"):  # It is a buffer, and was rounded with the weights.
            module.inv_freq = type(module)(model.config).inv_freq
    return model.double().eval()


def _add_draft_layer(path, config):
    """transformers has no such layer. This one repeats the last layer's weights."""
    tensors, size = load_file(path), config.hidden_size
    last, draft = (f"model.layers.{config.num_hidden_layers + n}." for n in (-1, 0))
    added = {key.removeprefix(last): x.clone() for key, x in tensors.items() if last in key}
    added |= {f"{name}.weight": torch.ones(size) for name in ("enorm", "hnorm", "shared_head.norm")}
    added["eh_proj.weight"] = 0.1 * torch.randn(size, 2 * size)
    save_file(tensors | {draft + key: x for key, x in added.items()}, path)


_seen = {}


@torch.library.custom_op("test::settle", mutates_args=())  # So that a graph repeats it.
def settle(x: Tensor) -> Tensor:
    """Each row in float32, with the very bits of the first row seen that is all but equal.

    The engine and the oracle differ in the last bits, so now and then they would round a value to
    different FP8 codes. Their rotary columns differ in order, so rows are compared sorted.
    """
    rows, order = x.reshape(-1, x.shape[-1]).float().nan_to_num().sort()
    old = _seen.get(x.shape[-1], rows[:0])
    seen = torch.cat([old, rows])
    digests = [each.unflatten(1, (8, -1)).mean(2).double() for each in (rows, seen)]
    first = torch.cat(
        [(torch.cdist(some, digests[1]) < 1e-4).max(1).indices for some in digests[0].split(64)]
    )
    _seen[x.shape[-1]] = torch.cat([old, rows[first == torch.arange(len(old), len(seen))]])
    return torch.empty_like(rows).scatter_(1, order, seen[first]).view(x.shape)


def quantise(x, power_of_two):
    """The e4m3 codes of each 128 values, and their scale."""
    groups = settle(x.unflatten(-1, (-1, 128)))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    if power_of_two:
        scales = scales.log2().ceil().exp2()
    return (groups / scales).to(torch.float8_e4m3fn).flatten(-2), scales[..., 0]


def dequantise(codes, scales):
    return (codes.double().unflatten(-1, (-1, 128)) * scales[..., None]).flatten(-2)


class _RoundedIndexer(TorchFunctionMode):
    """In transformers' indexer, the only joins that are 128 wide complete the queries and keys."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function is torch.cat and result.shape[-1] == 128:
            return dequantise(*quantise(result, power_of_two=True))
        return result


def round_as_sglang(model, fp8_cache):
    """The indexer's queries and keys are always in FP8."""

    def select(forward, *arguments, **options):
        with _RoundedIndexer():
            return forward(*arguments, **options)

    def expand(expand_kv, latent, rotary):
        latent = dequantise(*quantise(latent, power_of_two=False))
        return expand_kv(latent, settle(rotary).bfloat16().double())

    for layer in model.model.layers:
        attention = layer.self_attn
        if attention.indexer is not None:
            attention.indexer.forward = partial(select, attention.indexer.forward)
        if fp8_cache:
            attention.expand_kv = partial(expand, attention.expand_kv)
    return model
