"""The layer and its packed weights under PyTorch's compiler, transforms and tools."""

import copy
import io
import pickle
from dataclasses import FrozenInstanceError, replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import pagewarp
from support.experts import each_format, random_layer
from support.memory import int32, same_bits


@each_format
def test_compiles_whole_for_any_number_of_tokens(device, format):
    layer = random_layer(device, format, "tiled", bias=torch.bfloat16, limit=3.0)
    torch.compiler.reset()
    compiled = torch.compile(pagewarp.moe, fullgraph=True, backend="aot_eager")
    for tokens in 80, 7, 30:
        given = layer.of_tokens(slice(tokens)).arguments()
        assert same_bits(compiled(**given), pagewarp.moe(**given))
    out = torch.zeros_like(given["x"])
    assert same_bits(compiled(**given, out=out), pagewarp.moe(**given))
    assert out.any()


@each_format
def test_packed_weights_are_copied_but_never_stored(format):
    layer = random_layer("cpu", format)
    down = pagewarp.pack_experts(**vars(layer.down))
    for store in pickle.dumps, lambda x: torch.save({"down": x}, io.BytesIO()):
        with pytest.raises(TypeError, match="PackedExperts cannot be pickled or saved"):
            store(down)
    with pytest.raises(FrozenInstanceError):
        down.format = "int4"
    assert copy.deepcopy(down).data.data_ptr() != down.data.data_ptr()
    for duplicate in copy.copy, copy.deepcopy:
        assert same_bits(layer.run(down=duplicate(down)), layer.run())


def test_forward_mode_is_refused(device):
    layer = random_layer(device)
    with pytest.raises(NotImplementedError, match="moe has no forward mode"):
        torch.func.jvp(lambda x: layer.run(x=x), (layer.x,), (layer.x,))


@pytest.mark.parametrize("format", ["plain", "int4"])
def test_vmap_is_a_loop(device, format):
    layer = random_layer(device, format)
    given = layer.arguments()
    slices = (x.unflatten(0, (3, 4)) for x in (layer.x, layer.ids, layer.weights))
    mapped = torch.vmap(lambda x, i, w: pagewarp.moe(**given | {"x": x, "ids": i, "weights": w}))
    assert same_bits(mapped(*slices).flatten(0, 1), layer.run())


@each_format
@pytest.mark.parametrize("autocast_type", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_the_tokens_follow_the_weights(device, format, autocast_type):
    layer = random_layer(device, format)
    given, weights = layer.arguments(), layer.weights.to(autocast_type)
    with torch.autocast(device, autocast_type):
        got = pagewarp.moe(**given | {"x": layer.x.float(), "weights": weights})
    assert same_bits(got, layer.run(weights=weights.float()))


def test_autocast_narrows_a_float32_layer(device):
    layer = random_layer(device, dtype=torch.float16, bias=torch.float16)
    given = layer.arguments()
    wide = {name: given[name].float() for name in ("x", "gate_up", "down", "down_bias")}
    with torch.autocast(device, torch.float16):
        assert same_bits(pagewarp.moe(**given | wide), layer.run())


@each_format
def test_flops_count_the_routes_that_run(device, format):
    layer = random_layer(device, format, tokens=3, hidden=160, inner=96)
    layer.ids = int32([[0, 1], [-1, 3], [4, 2]], device)
    for routes, case in (
        (4, layer),
        (2, replace(layer, expert_map=int32([-1, 0, -1, 9, 1], device))),
    ):
        with FlopCounterMode(display=False) as counter:
            case.run()
        assert counter.get_total_flops() == routes * 6 * 160 * 96
