"""What pagewarp cannot do for a transformers model is refused by name."""

import subprocess
import sys

import pytest
import torch
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    FineGrainedFP8Config,
    masking_utils,
)
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

from support.small_models import config_of, models, tokens

IDS = tokens("cpu", 1, 4)
OFFSETS = torch.tensor([0, 2, 4], dtype=torch.int32)


def llama(**changes):
    return models("llama", "cpu", **changes)[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_mask": -torch.ones(1, 1, 4, 4)}, "an additive bias that is no mask"),
        ({"attention_mask": torch.ones(1, 1, 4, 4).long()}, "an additive bias that is no mask"),
        ({"attention_mask": torch.zeros(1, 1, 4, 4, requires_grad=True)}, "needs a gradient"),
        ({"attention_mask": torch.zeros(1, 1, 4, 5)}, r"shape \[1, 1, 4, 5\] in LlamaAttention"),
        ({"block_indices": torch.zeros(1, 1, 4, 1).int()}, "block_indices in LlamaAttention"),
        ({"output_attentions": True}, "output_attentions"),
        ({"position_bias": torch.zeros(1, 8, 4, 4)}, "position_bias"),
        ({"cu_seq_lens_q": OFFSETS}, "without cu_seq_lens_k"),
        (
            {"cu_seq_lens_q": OFFSETS, "attention_mask": torch.tensor([[0, 1, 1, 1]])},
            "together with an attention_mask",
        ),
    ],
)
def test_an_option_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        llama()(IDS, **options)


@pytest.mark.parametrize("model_type", ["bloom", "mpt", "xglm"])
def test_a_model_with_attention_code_of_its_own_is_refused(model_type):
    sizes = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(model_type, **sizes)
    with pytest.warns(UserWarning, match="has no effect"):
        model = AutoModel.from_config(config, attn_implementation="pagewarp")
    with pytest.raises(ValueError, match="Model, which has attention code of its own"):
        model(IDS)


def test_a_model_with_a_table_of_attention_classes_is_refused():
    config = config_of("gpt_neo", attention_types=[[["global"], 2]])
    with pytest.raises(ValueError, match=r"GPTNeo \(gpt_neo\), which has attention code of its"):
        AutoModel.from_config(config, attn_implementation="pagewarp")


def test_a_decoder_with_attention_code_of_its_own_is_refused():
    with pytest.warns(UserWarning, match="has no effect on TrOCR"):
        model = AutoModelForCausalLM.from_config(config_of("trocr"), attn_implementation="pagewarp")
    with pytest.raises(ValueError, match="pagewarp does not support TrOCR"):
        model.eval()(tokens("cpu", 1, 6))


def causal_mask():
    return masking_utils.create_causal_mask(llama().config, torch.zeros(1, 4, 64), None, None)


@pytest.mark.parametrize("options", [{}, {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS}])
def test_keys_that_the_mask_was_not_made_for_are_refused(options):
    layer = llama().model.layers[0].self_attn
    q, kv = torch.zeros(1, 8, 4, 16), torch.zeros(1, 2, 5, 16)
    with pytest.raises(ValueError, match=r"shape \[1, 1, 4, 4\] .* to \[1, 8, 4, 5\]"):
        AttentionInterface()["pagewarp"](layer, q, kv, kv, causal_mask(), **options)


def test_packed_positions_are_refused_in_a_model_that_makes_no_mask(monkeypatch):
    """As Moshi in release 5.17."""
    model = llama()
    expected = model(IDS).logits
    monkeypatch.setattr(f"{type(model).__module__}.create_causal_mask", lambda **_: None)
    torch.testing.assert_close(model(IDS, position_ids=torch.arange(4)[None]).logits, expected)
    with pytest.raises(ValueError, match="packed position_ids in LlamaAttention"):
        model(IDS, position_ids=torch.tensor([[0, 1, 0, 1]]))


def test_fp8_experts_in_other_blocks_are_refused():
    model = AutoModel.from_config(config_of("mixtral"), experts_implementation="pagewarp")
    settings = FineGrainedFP8Config(weight_block_size=(16, 16))
    experts = replace_with_fp8_linear(model, quantization_config=settings).layers[0].mlp.experts
    with pytest.raises(ValueError, match=r"block-scaled FP8 experts with blocks of \(16, 16\)"):
        experts(torch.zeros(1, 64), torch.tensor([[0, 1]]), torch.ones(1, 2))


def test_importing_pagewarp_leaves_transformers_alone():
    code = "import sys, pagewarp.integrations; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
