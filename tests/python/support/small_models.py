"""Small random transformers models, and the bound that holds pagewarp to their eager results."""

import copy

import torch
import transformers

import pagewarp.integrations.transformers  # noqa: F401

VOCABULARY = 96
WINDOW = 8
PRECISION = {"cpu": torch.float32, "cuda": torch.bfloat16}

# Weights this large make attention far from uniform, so that a wrong mask shows.
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 4},
}
# For what only some models do.
OTHERS = {
    "mistral": {"sliding_window": WINDOW},
    "gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
}
WITH_EXPERTS = ("qwen3_moe", "gpt_oss")


def models(family, device, dtype=None, **changes):
    """The same weights three times: on pagewarp, eager in the same type, and eager in float32."""
    dtype = dtype or PRECISION[device]
    options = COMMON | (FAMILIES | OTHERS)[family] | changes
    if family in WITH_EXPERTS:
        # In 16 bits a near tie picks other experts, which would swamp the error being measured.
        options["num_experts_per_tok"] = 2 if dtype == torch.float32 else 4
    return trio_of(transformers.AutoModelForCausalLM, family, device, options, dtype)


def trio_of(kind, family, device, options, dtype=None):
    """As `models`, for any of transformers' automatic classes."""
    config, dtype = transformers.AutoConfig.for_model(family, **options), dtype or PRECISION[device]

    def build(name, precision):
        experts = {"experts_implementation": name} if family in WITH_EXPERTS else {}
        return kind.from_config(
            copy.deepcopy(config), attn_implementation=name, dtype=precision, **experts
        )

    torch.manual_seed(0)
    ours, plain, exact = (
        build("pagewarp", dtype),
        build("eager", dtype),
        build("eager", torch.float32),
    )
    for name, parameter in ours.named_parameters():
        if name.endswith(("bias", "sinks")):
            torch.nn.init.normal_(parameter, std=1.0 if name.endswith("sinks") else 0.2)
    for model in plain, exact:
        model.load_state_dict(ours.state_dict())
    return [model.to(device).eval() for model in (ours, plain, exact)]


def config_of(model_type, **changes):
    """For a model that is only built, or refused."""
    sizes = {
        "xlnet": {"d_model": 64, "n_head": 4, "d_head": 16, "d_inner": 32, "n_layer": 1},
        "trocr": {"d_model": 64, "decoder_attention_heads": 4, "decoder_layers": 1},
        "jetmoe": {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1},
    }.get(model_type, COMMON | {"num_key_value_heads": 8, "intermediate_size_mlp": 32})
    options = sizes | {"vocab_size": VOCABULARY} | changes
    return transformers.AutoConfig.for_model(model_type, **options)


def tokens(device, *shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(1, VOCABULARY, shape, generator=generator).to(device)


def generate_greedily(model, ids, mask, new, cache):
    """The whole texts, and the logits of the `new` tokens."""
    result = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=new,
        do_sample=False,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return result.sequences, torch.stack(result.logits, 1)


def assert_as_accurate(ours, plain, exact):
    """Each argument maps names to tensors. Errors are relative, in the Euclidean norm.

    The bound is twice eager's largest error: that of one short tensor alone is mostly luck.
    """

    def error(result, name):
        return ((result[name].float() - exact[name]).norm() / exact[name].norm()).item()

    assert ours.keys() == exact.keys()
    bound = max(2e-5, *(2 * error(plain, name) for name in exact))
    assert bound < 0.5, "eager is too far off to judge by"
    for name in exact:
        assert error(ours, name) <= bound, name


def assert_trains_alike(trio, run_ours, run_eager=None):
    """The `run`s give a model's logits, [tokens, vocabulary]."""
    logits, gradients = [], []
    for model, run in zip(trio, (run_ours, *[run_eager or run_ours] * 2), strict=True):
        result = run(model.train())
        torch.nn.functional.cross_entropy(
            result.float(), tokens(result.device, len(result))
        ).backward()
        logits.append({"logits": result.detach()})
        gradients.append({name: weight.grad for name, weight in model.named_parameters()})
    assert_as_accurate(*logits)
    assert_as_accurate(*gradients)
