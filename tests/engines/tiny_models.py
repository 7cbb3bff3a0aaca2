"""Random models for the engines to load, and what transformers makes of them."""

import torch
import transformers

VOCABULARY = 128
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # Attention is then far from uniform, and a wrong key shows.
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {  # On a CPU, SGLang has no other rotary embedding for DeepSeek.
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
LLAMA4 = SIZES | {
    "num_hidden_layers": 4,  # The fourth has no chunks.
    "head_dim": 32,
    "attention_chunk_size": 16,
    "intermediate_size_mlp": 64,
    "interleave_moe_layer_step": 8,
    "use_qk_norm": False,  # SGLang would round to bfloat16 there.
    "attn_temperature_tuning": False,
}
LLAMA4_VISION = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28} | {
    "hidden_size": 16,
    "intermediate_size": 64,
    "vision_output_dim": 16,
    "projector_input_dim": 16,
    "projector_output_dim": 16,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, head_dim=32),
    "gemma2": lambda: transformers.Gemma2Config(
        **SIZES,
        head_dim=32,
        query_pre_attn_scalar=24,
        hidden_act="gelu_pytorch_tanh",
        sliding_window=20,
        attn_logit_softcapping=3.0,
        final_logit_softcapping=None,
    ),
    "bloom": lambda: transformers.BloomConfig(  # ALiBi's slopes are irregular for six heads.
        vocab_size=VOCABULARY, hidden_size=192, n_head=6, n_layer=2, initializer_range=0.1
    ),
    "llama4": lambda: transformers.Llama4Config(text_config=LLAMA4, vision_config=LLAMA4_VISION),
    "deepseek": lambda: transformers.DeepseekV3Config(
        **SIZES | {"num_key_value_heads": 4},
        first_k_dense_replace=2,
        rope_parameters=dict(YARN),
        moe_layer_freq=1,
        q_lora_rank=32,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
    ),
}


def save(name, folder, **changes):
    """Writes the model to `folder`, and returns it in float64 with eager attention."""
    torch.manual_seed(0)
    config = CONFIGS[name]()
    config.update(changes)
    has_images = hasattr(config, "vision_config")
    kind = (
        transformers.AutoModelForImageTextToText
        if has_images
        else transformers.AutoModelForCausalLM
    )
    model = kind.from_config(config, attn_implementation="eager")
    model.save_pretrained(folder)
    return model.double().eval()


def prompts(*lengths):
    """They start with the same 32 tokens, for the engines' prefix caches to find."""
    generator = torch.Generator().manual_seed(1)
    shared = torch.randint(3, VOCABULARY, (32,), generator=generator).tolist()
    return [
        (shared + torch.randint(3, VOCABULARY, (n,), generator=generator).tolist())[:n]
        for n in lengths
    ]


@torch.no_grad()
def logprobs_after(model, tokens):
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def check_close(logprobs, expected):
    torch.testing.assert_close(torch.as_tensor(logprobs).double(), expected, rtol=0, atol=2e-4)


def check(model, prompt, tokens, logprobs):
    """An engine in float32 chose `tokens` greedily, and gave them `logprobs`."""
    best, expected = logprobs_after(model, prompt + tokens[:-1])[len(prompt) - 1 :].max(-1)
    assert tokens == expected.tolist()
    if logprobs is not None:
        check_close(logprobs, best)
