"""Models that use the attention interface as few others do."""

from unittest.mock import patch

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import eager_attention_forward
from transformers.models.voxtral_realtime.modeling_voxtral_realtime import VoxtralRealtimeTextModel

import pagewarp
from support.small_models import COMMON, PRECISION, assert_as_accurate, tokens, trio_of


def assert_attends_as_eager(device, query_shape, key_shape, **attributes):
    """The shapes are [batch, heads, tokens, dim]."""
    torch.manual_seed(0)
    dtype, layer = PRECISION[device], torch.nn.Module()
    vars(layer).update(attributes)
    layer.num_key_value_groups = query_shape[1] // key_shape[1]
    given = [torch.randn(shape).to(device, dtype) for shape in (query_shape, key_shape, key_shape)]

    def results(attention, precision):
        q, k, v = (x.to(precision, copy=True).requires_grad_() for x in given)
        out, _ = attention(layer, q, k, v, None, scaling=0.05)
        out.float().square().sum().backward()
        return {"out": out.detach(), "q": q.grad, "k": k.grad, "v": v.grad}

    assert_as_accurate(
        results(transformers.AttentionInterface()["pagewarp"], dtype),
        results(eager_attention_forward, dtype),
        results(eager_attention_forward, torch.float32),
    )


@pytest.mark.parametrize(("queries", "keys"), [(1, 3), (3, 1)])
def test_a_batch_of_one_is_broadcast(device, queries, keys):
    assert_attends_as_eager(device, (queries, 2, 5, 16), (keys, 2, 7, 16))


def test_a_layer_that_is_no_decoder_and_gets_no_mask_is_not_causal(device):
    assert_attends_as_eager(device, (2, 2, 5, 16), (2, 2, 7, 16), is_causal=True, is_decoder=False)


@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.parametrize("width", [512, 513, 1024])
def test_only_heads_wider_than_the_kernels_are_left_to_pytorch(device, width, key_heads, recwarn):
    with patch.object(pagewarp, "attention", wraps=pagewarp.attention) as attention:
        assert_attends_as_eager(device, (2, 2, 5, width), (2, key_heads, 7, width))
    assert attention.called == (width <= 512)
    assert any("does not run" in str(warning.message) for warning in recwarn) == (width > 512)


@torch.no_grad()
def test_a_model_that_transformers_names_but_does_not_export(device):
    class Voxtral:
        from_config = VoxtralRealtimeTextModel._from_config

    def run(model):
        delay = torch.ones(1, 1, 64, device=device, dtype=model.dtype)
        return {"states": model(tokens(device, 2, 6), t_cond=delay).last_hidden_state}

    assert_as_accurate(*map(run, trio_of(Voxtral, "voxtral_realtime_text", device, COMMON)))


@pytest.mark.filterwarnings("ignore:.*no effect on InformerEncoder")
@torch.no_grad()
def test_layers_that_halve_the_tokens_get_no_mask(device):
    series = torch.randn(2, 19, device=device)

    def run(model):
        past, future = series.to(model.dtype).split([15, 4], 1)
        times, later_times = series.to(model.dtype)[..., None].split([15, 4], 1)
        torch.manual_seed(0)  # Informer samples its keys.
        output = model(
            past,
            times,
            torch.ones_like(past),
            future_values=future,
            future_time_features=later_times,
        )
        return {"states": output.last_hidden_state}

    options = {"prediction_length": 4, "context_length": 8, "num_time_features": 1}
    assert_as_accurate(*map(run, trio_of(transformers.AutoModel, "informer", device, options)))
