"""Random sparse models for vLLM to load, and oracles that round to FP8 where it does."""

from collections import defaultdict
from copy import deepcopy
from functools import partial
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny_models

TOP = 128  # vLLM turns V3.2's positions into slots 128 at a time.
_SIZES = tiny_models.SIZES | {
    "initializer_range": 0.1,
    "q_lora_rank": 32,
    "index_n_heads": 16,  # With fewer, many keys would tie at a score of 0.
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
}
_V32 = _SIZES | {
    "num_key_value_heads": 4,
    "index_topk": TOP,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "rms_norm_eps": 1e-6,  # transformers gives the latent norms no other.
}
CONFIGS = {
    "deepseek_v32": partial(
        transformers.DeepseekV32Config,
        **_V32,
        rope_parameters=dict(tiny_models.YARN),
        num_nextn_predict_layers=1,
    ),
    "glm": partial(
        transformers.GlmMoeDsaConfig,
        **_V32,
        indexer_types=["full", "shared"],
        indexer_rope_interleave=True,
    ),
    "deepseek_v4": partial(
        transformers.DeepseekV4Config,
        **_SIZES | {"num_hidden_layers": 3, "num_attention_heads": 8, "num_key_value_heads": 1},
        layer_types=[
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
        ],
        mlp_layer_types=["moe"] * 3,
        topk_method="noaux_tc",
        index_topk=16,
        sliding_window=32,
        o_groups=2,
        o_lora_rank=32,
        hc_mult=2,
        hc_sinkhorn_iters=2,
    ),
}


def save(name, folder, **changes):
    """Writes the model to `folder`, and returns it in float64 with eager attention."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        deepcopy(CONFIGS[name])(**deepcopy(changes)),
        attn_implementation="eager",
        experts_implementation="eager",
    ).requires_grad_(False)
    for key, parameter in model.named_parameters():
        if key.endswith(("sinks", "position_bias")):  # They start as zeros.
            parameter.normal_(std=2)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for saved, published in (".attn.norm.", ".attn.kv_norm."), ("hc_head.hc_", "hc_head_"):
        tensors = {key.replace(saved, published): value for key, value in tensors.items()}
    if name == "deepseek_v32":
        tensors |= _draft_layer(tensors)
    save_file({key: value.clone() for key, value in tensors.items()}, folder / "model.safetensors")
    return model.double().eval()


def _draft_layer(tensors):
    """For MTP: the last layer again, fed with the next token's embedding alone."""
    last, ones = "model.layers.1.", torch.ones_like(tensors["model.norm.weight"])
    own = {key.removeprefix(last): value for key, value in tensors.items() if key.startswith(last)}
    own |= {f"{name}.weight": ones for name in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj.weight"] = torch.eye(len(ones), 2 * len(ones))
    return {f"model.layers.2.{key}": value for key, value in own.items()}


def next_draft(model, tokens):
    """What that layer proposes after `tokens`."""
    embeddings = model.model.norm(model.model.embed_tokens(torch.tensor([tokens[1:]])))
    embeddings[:, 0] = 0
    with mock.patch.object(model.model, "layers", model.model.layers[1:]):
        return model(inputs_embeds=embeddings, use_cache=False).logits[0, -1].argmax().item()


def errors(model, prompt, answer, logprobs):
    """For an answer that need not be the oracle's own."""
    rows = tiny_models.logprobs_after(model, prompt + answer[:-1])[len(prompt) - 1 :]
    return (torch.tensor(logprobs) - rows[range(len(answer)), answer]).abs()


def quantise(x, width, least=1e-4 / 448):
    """e4m3 codes, and a power of two as the scale of each `width` of them."""
    blocks = x.float().unflatten(-1, (-1, width))
    scales = (blocks.abs().amax(-1, keepdim=True) / 448).clamp(min=least).log2().ceil().exp2()
    return (blocks / scales).to(torch.float8_e4m3fn).flatten(-2), scales[..., 0]


def in_fp8(x, width, least=1e-4 / 448):
    codes, scales = quantise(x, width, least)
    return codes.double() * scales.repeat_interleave(width, -1)


def in_record(x, width, least=1e-4 / 448):
    """The rotary 64 are in bfloat16."""
    return torch.cat([in_fp8(x[..., :-64], width, least), x[..., -64:].bfloat16().double()], -1)


class Rows:
    """Makes two computations of one row agree to the bit before they are rounded.

    The engine's float32 and the oracle's float64 put a few values in a million on different sides
    of a rounding boundary, which is a step of 6% in FP8. So a row within 2e-4 of one seen before
    becomes that row. Rows are compared sorted, since transformers reorders the rotary columns.
    """

    def __init__(self):
        self._rows = defaultdict(list)
        self._prints = defaultdict(lambda: torch.full((1, 8), torch.inf))

    def settle(self, x):
        """`x` is [rows, ...]."""
        values, order = x.float().nan_to_num().sort()
        flat, shape = values.flatten(1), x.shape[1:]
        axes = torch.randn(flat.shape[1], 8, generator=torch.Generator().manual_seed(0))
        prints, seen = flat @ axes, self._rows[shape]
        gaps, nearest = torch.cdist(prints, self._prints[shape], p=torch.inf).min(1)
        is_new = gaps > 2e-4 * flat.norm(dim=1)
        for row in (~is_new).nonzero()[:, 0].tolist():
            values[row] = seen[nearest[row] - 1]
        seen += values[is_new]
        self._prints[shape] = torch.cat([self._prints[shape], prints[is_new]])
        return torch.empty_like(values).scatter_(-1, order, values)


def round_indexers(model, rows):
    """Their first product is of queries [1, rows, heads, 128] and keys [1, 1, 128, keys]."""
    matmul = torch.matmul

    def product(a, b):
        if a.shape[-1] == 128:
            a = in_fp8(rows.settle(a[0]), 128)[None].float()
            b = in_fp8(rows.settle(b[0, 0].T), 128).T.float() if b.numel() else b
        return matmul(a, b)

    for name, module in model.named_modules():
        if name.endswith("indexer"):
            module.forward = mock.patch.object(torch, "matmul", product)(module.forward)


def round_latents(model, rounding):
    """`rounding` takes and gives the cache's rows, [tokens, 576]."""

    def rounded(expand):
        def expand_rounded(latent, rope):
            row = rounding(torch.cat([latent, rope], -1)[0, 0])[None, None]
            return expand(row[..., :512], row[..., 512:])

        return expand_rounded

    for layer in model.model.layers:
        layer.self_attn.expand_kv = rounded(layer.self_attn.expand_kv)


def round_v4_keys(patch, rows):
    """The window and the compressed keys come as one tensor, which is the values too."""
    module = transformers.models.deepseek_v4.modeling_deepseek_v4
    attend = module.eager_attention_forward

    def attend_rounded(layer, q, k, v, *args, **options):
        k = in_record(rows.settle(k[0, 0]), 64)[None, None]
        return attend(layer, q, k, k, *args, **options)

    patch.setattr(module, "eager_attention_forward", attend_rounded)
