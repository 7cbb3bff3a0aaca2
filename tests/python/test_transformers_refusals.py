"""What pagewarp cannot do for a transformers model is refused by name."""

import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModel, masking_utils

from small_models import models, tokens

IDS = tokens("cpu", 1, 4)
OFFSETS = torch.tensor([0, 2, 4], dtype=torch.int32)


def llama(**changes):
    return models("llama", "cpu", **changes)[0]


def test_dropout_is_refused_only_in_training():
    model = llama(attention_dropout=0.1)
    assert torch.equal(model(IDS).logits, llama()(IDS).logits)
    with pytest.raises(ValueError, match=r"dropout, which is 0\.1"):
        model.train()(IDS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_mask": torch.tensor([[1, 0, 1, 1]])}, "padding between tokens"),
        ({"attention_mask": torch.zeros(1, 1, 4, 4)}, "ready-made attention_mask"),
        ({"output_attentions": True}, "output_attentions"),
        ({"position_bias": torch.zeros(1, 8, 4, 4)}, "position_bias"),
        ({"is_causal": False}, "bidirectional_mask_function"),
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
    model = AutoModel.from_config(config, attn_implementation="pagewarp")
    with pytest.raises(ValueError, match="Model, which has attention code of its own"):
        model(IDS)


def skip_odd_keys(batch, head, query, key):
    return key % 2 == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"and_mask_function": skip_odd_keys}, "skip_odd_keys"),
        ({"or_mask_function": skip_odd_keys}, "or_masks"),
        ({"block_sequence_ids": torch.tensor([[-1, 0, 0, -1]])}, "or_masks"),
    ],
)
def test_an_overlay_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        masking_utils.create_causal_mask(
            llama().config, torch.zeros(1, 4, 64), None, None, **options
        )


def test_chunks_are_refused():
    config = llama(attention_chunk_size=2).config
    with pytest.raises(ValueError, match="chunked_overlay"):
        masking_utils.create_chunked_causal_mask(config, torch.zeros(1, 4, 64), None, None)


def test_importing_pagewarp_leaves_transformers_alone():
    code = "import sys, pagewarp.integrations; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
