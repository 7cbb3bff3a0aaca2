"""Checkpoints with routed experts, through SGLang's own loader, dispatcher and scheduler."""

import os
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from sglang.srt.arg_groups.model_overrides import gpt_oss
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.layers.moe import MoeA2ABackend
from sglang.srt.layers.moe.fused_moe_triton import layer as fused
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.topk import BypassedTopKOutput, StandardTopKOutput
from sglang.srt.model_loader import get_model
from sglang.srt.models import deepseek_v2

import expert_checkpoints
import pagewarp
import tiny_models
from expert_checkpoints import CHECKPOINTS, EXPERTS, HIDDEN, INNER, PREFIX
from pagewarp.integrations.sglang import expert_support
from pagewarp.integrations.sglang import experts as plugin
from pagewarp.integrations.sglang.log import report
from sglang_graphs import GRAPHS, capture_decode
from sglang_on_cpu import Changed, changed, forked, generate, listen, start
from support.experts import random_layer


def serve(name, format, folder, flags=""):
    """Returns the checkpoint, the scheduler, and the rows that pagewarp logs."""
    checkpoint, log = expert_checkpoints.write(name, format, folder), listen()
    standard.get_device = lambda: "cpu"
    with changed(gpt_oss, "get_platform", is_sm90=True):  # So that it pads for Marlin.
        scheduler = start(folder, f"{GRAPHS} --dtype bfloat16 --disable-radix-cache {flags}")
    return checkpoint, scheduler, log


def load_block(scheduler, **parallel):
    """Builds the model anew, and returns its MLP. `parallel` holds for the experts alone."""
    runner = scheduler.tp_worker.model_runner
    with changed(fused, "get_parallel", **parallel), changed(standard, "get_parallel", **parallel):
        model = get_model(
            model_config=runner.model_config,
            load_config=runner.load_config,
            device_config=DeviceConfig("cpu"),
        )
    return model.model.layers[0].mlp


def run(experts, layer):
    return experts(layer.x.clone(), StandardTopKOutput(layer.weights, layer.ids, None))


def check_generation(scheduler, model, lengths=(100, 60), tokens=9):
    prompts = tiny_models.prompts(*lengths)
    requests, _ = generate(scheduler, prompts, tokens, since=0)
    for prompt, request in zip(prompts, requests, strict=True):
        got = request.logprob.input_token_logprobs_val[1:]
        got += request.logprob.output_token_logprobs_val
        expert_checkpoints.check_logprobs(model, prompt, list(request.output_ids), got)


def whole_and_in_shards(name, format, folder):
    checkpoint, scheduler, log = serve(name, format, folder)
    attention = "latent attention" if name == "deepseek" else "attention"
    assert log == [(f"{format} experts", "pagewarp"), (attention, "pagewarp")]
    runner, layer = scheduler.tp_worker.model_runner, checkpoint.layer
    layer.check(run(runner.model.get_submodule(PREFIX), layer))

    for kind in ["tp"] if (name, format) == ("gpt-oss", "plain") else ["tp", "ep"]:
        parts = []
        for rank in range(2):
            shard = load_block(
                scheduler, **{f"moe_{kind}_size": 2, f"moe_{kind}_rank": rank}
            ).experts
            assert shard.num_local_experts == EXPERTS // (2 if kind == "ep" else 1)
            assert shard.quant_method.storage.format == format
            parts.append(run(shard, layer))
        assert all(part.any() for part in parts)
        layer.check(sum(parts))

    graphs = capture_decode(runner)
    check_generation(scheduler, checkpoint.model)
    assert graphs.replays
    update_weights(scheduler, layer, name, format, folder / "update")


def update_weights(scheduler, original, name, format, folder):
    """As in RL. The graphs go on reading the memory that they were captured with."""
    runner = scheduler.tp_worker.model_runner
    updater, experts = runner.weight_updater, runner.model.get_submodule(PREFIX)
    checkpoint = expert_checkpoints.write(name, format, folder, seed=7)
    succeeded, message = updater.update_weights_from_disk(str(folder), "auto")
    if format == "mxfp4":
        assert not succeeded
        assert "pagewarp does not support online updates of MXFP4 experts" in message
        return
    assert succeeded, message
    check_generation(scheduler, checkpoint.model)

    def of_one_expert(key):
        return f"{PREFIX}.1." in key

    assert updater.update_weights_from_disk(str(folder), "auto", of_one_expert)[0]
    checkpoint.layer.check(run(experts, checkpoint.layer))

    # Without `begin_weight_update`, packed weights are left as they were.
    tensors = load_file(folder.parent / "model.safetensors")
    succeeded, _ = updater.load_weights_from_distributed([*tensors.items()])
    assert succeeded == (format != "int4")
    held = original if succeeded else checkpoint.layer
    held.check(run(experts, held))


@pytest.mark.parametrize(("name", "format"), [*CHECKPOINTS, ("gpt-oss", "plain")])
def test_a_checkpoint_whole_in_shards_and_updated(name, format, tmp_path):
    forked(whole_and_in_shards, name, format, tmp_path)


def under_sglangs_attention(folder):
    """In float32, since Triton's interpreter cannot multiply bfloat16."""
    os.environ["PAGEWARP_ATTENTION"] = "0"
    checkpoint, scheduler, log = serve("qwen3", "plain", folder, "--dtype float32")
    assert log == [
        ("attention", "SGLang", "PAGEWARP_ATTENTION is 0"),
        ("plain experts", "pagewarp"),
    ]
    runner = scheduler.tp_worker.model_runner
    assert type(runner.attn_backend).__name__ == "TritonAttnBackend"
    check_generation(scheduler, checkpoint.model)


def test_the_experts_alone(tmp_path):
    forked(under_sglangs_attention, tmp_path)


def in_deterministic_inference(folder):
    checkpoint, scheduler, _ = serve("qwen3", "plain", folder)
    experts = scheduler.tp_worker.model_runner.model.get_submodule(PREFIX)
    for is_on in False, True:
        mode = Changed(None, enable_deterministic_inference=is_on)
        with (
            changed(plugin, "get_exec", deterministic=mode),
            patch.object(pagewarp, "moe", wraps=pagewarp.moe) as moe,
        ):
            checkpoint.layer.check(run(experts, checkpoint.layer))
        assert moe.call_args.kwargs["batch_invariant"] is is_on


def test_deterministic_inference_makes_the_experts_batch_invariant(tmp_path):
    forked(in_deterministic_inference, tmp_path)


def scaled_as_on_a_gpu(flags, folder):
    checkpoint, scheduler, _ = serve("deepseek", "plain", folder, flags)
    with patch.object(plugin, "is_cuda", lambda: True):
        block = load_block(scheduler)
    assert block.experts.num_local_experts == EXPERTS + bool(flags)
    assert block.routed_scaling_factor == 2.5
    x = checkpoint.layer.x
    routing = block.gate_and_topk(x, None, None, False)
    with (
        patch.object(deepseek_v2, "_is_cuda", True),
        patch.object(block, "gate_and_topk", lambda *_: routing),
    ):
        got = block.forward_normal(x.clone())
    expected = checkpoint.model.model.layers[0].mlp(x[None].double())[0]
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.01


@pytest.mark.parametrize("flags", ["", "--enforce-shared-experts-fusion"], ids=["apart", "fused"])
def test_the_routed_scaling_factor_applies_once_and_spares_the_shared_expert(flags, tmp_path):
    forked(scaled_as_on_a_gpu, flags, tmp_path)


def new_layer(layer=None, **options):
    """One of SGLang's own making, with the plain weights of `layer` if that is given."""
    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "intermediate_size": INNER, "top_k": 2}
    experts = fused.FusedMoE(layer_id=0, params_dtype=torch.bfloat16, **sizes | options)
    if layer is not None:
        experts.w13_weight.copy_(layer.gate_up.data)
        experts.w2_weight.copy_(layer.down.data)
        experts.quant_method.process_weights_after_loading(experts)
    return experts


def check_honoured():
    layer = random_layer("cpu", experts=EXPERTS, hidden=HIDDEN, inner=INNER)
    oai = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 0.5, "gate_up_interleaved": False}
    for options, meaning in (
        ({"swiglu_limit": 0.5}, {"limit": 0.5}),
        ({"activation": "gelu_tanh"}, {"activation": "geglu"}),
        (oai, {"activation": "swiglu_oai", "limit": 0.5}),
    ):
        replace(layer, **meaning).check(run(new_layer(layer, **options), layer))

    single = replace(layer, ids=layer.ids[:, :1], weights=layer.weights[:, :1])
    got = run(new_layer(layer, top_k=1, apply_router_weight_on_input=True), single)
    scaled = layer.x * single.weights.bfloat16()
    replace(single, x=scaled, weights=torch.ones_like(single.weights)).check(got)

    assert run(new_layer(layer), layer.of_tokens(slice(0))).shape == (0, HIDDEN)
    with pytest.raises(ValueError, match="ids and weights, and got BypassedTopKOutput"):
        new_layer(layer)(layer.x, BypassedTopKOutput(layer.x, None, None))


def options_are_honoured_or_named(folder):
    _, _, log = serve("qwen3", "plain", folder, "--moe-runner-backend triton")
    assert log[0] == (
        "plain experts",
        "SGLang",
        "pagewarp does not take --moe-runner-backend triton",
    )
    expert_support.is_moe_runner_backend_explicit = lambda _: False
    check_honoured()
    report()

    def why_it_stays(**options):
        assert not isinstance(new_layer(**options).quant_method, plugin.Experts)
        report()
        return log.why()

    for options, words in (
        ({"activation": "gelu"}, "the activation gelu"),
        ({"is_gated": False}, "is_gated=False"),
        ({"gemm1_clamp_limit": 7}, "gemm1_alpha=None gemm1_beta=None gemm1_clamp_limit=7"),
        ({"gemm1_alpha": 1.5, "gemm1_clamp_limit": 7}, "gemm1_alpha=1.5"),
        ({"no_combine": True, "inplace": False}, "results that are not combined"),
        ({"apply_router_weight_on_input": True}, "routing weights on the input"),
        ({"hidden_size": 48}, "a hidden size of 48"),
    ):
        assert words in why_it_stays(**options)

    seen, settings = partial(changed, expert_support), expert_support.get_exec()
    for change, words in (
        (seen("get_lora", enable_lora=True), "LoRA"),
        (seen("get_exec", moe=Changed(settings.moe, enable_eplb=True)), "EPLB"),
        (seen("get_exec", offload=Changed(settings.offload, cpu_offload_gb=1)), "offloaded"),
        (seen("get_model", load_format="sharded_state"), "--load-format sharded_state"),
        (
            patch.object(expert_support, "get_moe_a2a_backend", lambda: MoeA2ABackend.DEEPEP),
            "--moe-a2a-backend deepep",
        ),
        (patch.dict(os.environ, PAGEWARP_EXPERTS="0"), "PAGEWARP_EXPERTS is 0"),
    ):
        with change:
            assert words in why_it_stays()


def test_options_are_honoured_or_named(tmp_path):
    forked(options_are_honoured_or_named, tmp_path)


def under_another_back_end(folder):
    _, scheduler, log = serve("qwen3", "plain", folder, "--attention-backend torch_native")
    experts = scheduler.tp_worker.model_runner.model.get_submodule(PREFIX)
    assert not log
    assert not isinstance(experts.quant_method, plugin.Experts)
    with pytest.raises(AssertionError, match="GptOssForCausalLM requires one of"):
        serve("gpt-oss", "mxfp4", folder / "other", "--attention-backend torch_native")


def test_another_back_end_changes_nothing(tmp_path):
    forked(under_another_back_end, tmp_path)
