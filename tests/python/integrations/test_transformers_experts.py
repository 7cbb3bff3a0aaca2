"""The experts (MoE) implementation alone, where the routing can be chosen."""

from unittest.mock import patch

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear
from transformers.integrations.moe import use_experts_implementation

import pagewarp
from support.experts import each_regime, random_layer
from support.small_models import PRECISION, assert_as_accurate, config_of, models

EXPERTS = 4


@use_experts_implementation(has_gate=False)
class UngatedExperts(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.num_experts, self.act_fn = EXPERTS, torch.nn.GELU()
        generator = torch.Generator().manual_seed(0)
        up, down = (torch.randn(2, EXPERTS, 64, 64, generator=generator) / 8).bfloat16()
        self.up_proj, self.down_proj = torch.nn.Parameter(up), torch.nn.Parameter(down)

    def forward(self, x, index, weights):
        hidden = self.act_fn(torch.einsum("tknd,td->tkn", self.up_proj[index], x))
        return (
            torch.einsum("tkdn,tkn->tkd", self.down_proj[index], hidden) * weights[..., None]
        ).sum(1)


def layers(kind, device):
    if kind != "ungated":
        return [model.model.layers[0].mlp.experts for model in models(kind, device)]
    dtype = PRECISION[device]
    return [
        UngatedExperts(transformers.PreTrainedConfig(experts_implementation=name)).to(device, kind)
        for name, kind in (("pagewarp", dtype), ("eager", dtype), ("eager", torch.float32))
    ]


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "ungated"])
def test_uneven_routing_with_an_idle_expert_and_one_on_another_rank(device, kind):
    generator = torch.Generator().manual_seed(0)
    x, grad = torch.randn(2, 50, 64, generator=generator).bfloat16().to(device)
    weights = torch.rand(50, 2, generator=generator).bfloat16().to(device)
    choices = torch.rand(50, 4, generator=generator).topk(2).indices
    index = torch.tensor([0, 2, 3, EXPERTS])[choices].to(device)
    here = index < EXPERTS

    results = []
    for layer in layers(kind, device):
        dtype = layer.down_proj.dtype
        inputs = {"x": x, "weights": weights}
        inputs = {name: t.to(dtype, copy=True).requires_grad_() for name, t in inputs.items()}
        if layer.config._experts_implementation == "pagewarp":
            with patch("pagewarp.moe", wraps=pagewarp.moe) as whole_layer:
                out = layer(inputs["x"], index, inputs["weights"])
            assert whole_layer.called == (kind == "qwen3_moe")
        else:  # Not every eager layer takes such an id, so it gets a weight of 0.
            out = layer(inputs["x"], index * here, inputs["weights"] * here)
        out.backward(grad.to(dtype))
        leaves = inputs | dict(layer.named_parameters())
        results.append({"out": out.detach()} | {name: leaf.grad for name, leaf in leaves.items()})
    assert_as_accurate(*results)
    assert not results[0]["down_proj"][1].any()


@each_regime
@pytest.mark.parametrize(
    ("format", "limit"), [("plain", None), ("fp8-block", None), ("fp8-block", 0.5)]
)
def test_inference_is_one_call_of_the_whole_layer(device, regime, format, limit):
    layer = random_layer(device, format, regime, limit=limit)
    layer.ids = layer.ids.long()
    layer.ids[0, 0] = layer.experts  # On another rank.
    config = config_of("mixtral")
    config.update(
        {"hidden_size": 256, "intermediate_size": 128, "num_local_experts": layer.experts}
    )
    config.swiglu_limit = limit
    model = transformers.AutoModel.from_config(config, experts_implementation="pagewarp")
    if format == "fp8-block":
        replace_with_fp8_linear(model, quantization_config=transformers.FineGrainedFP8Config())
    experts = model.layers[0].mlp.experts
    for name, stored in ("gate_up_proj", layer.gate_up), ("down_proj", layer.down):
        setattr(experts, name, torch.nn.Parameter(stored.data))
        if stored.scale is not None:
            setattr(experts, f"{name}_scale_inv", torch.nn.Parameter(stored.scale))

    with patch("pagewarp.moe", wraps=pagewarp.moe) as whole_layer, torch.no_grad():
        got = experts(layer.x, layer.ids, layer.weights)
    whole_layer.assert_called_once()
    layer.check(got)
    if format == "fp8-block":  # Users often leave gradients on.
        assert torch.equal(experts(layer.x, layer.ids, layer.weights), got)
