"""Gives a layer's parameters the shapes that pagewarp reads, before SGLang loads into them."""

from functools import partial
from typing import Any

from torch import Tensor

from pagewarp.integrations._engine_experts import FP8_BLOCK, INT4, MATRICES, MXFP4, shard_width


def fit(layer: Any) -> None:
    """`layer` has been adopted, and its parameters are still empty."""
    storage, inner = layer.quant_method.storage, layer.intermediate_size_per_partition
    width = shard_width(storage.format, inner)
    if storage is FP8_BLOCK and width != inner:
        _pad_to_whole_blocks(layer, width)
    elif storage is MXFP4:
        _cut_runners_padding(layer, width)
    elif storage is INT4:
        _drop_reordering_tables(layer)


def _pad_to_whole_blocks(layer: Any, width: int) -> None:
    """SGLang would split the scales of a block that two ranks share. Here it goes to one of them.

    The ranks share out a matrix that ends in enough zeros for each to get `width` of it.
    """
    method = layer.quant_method
    method.weight_block_size = method.quant_config.weight_block_size
    sizes = layer.num_local_experts, layer.hidden_size, width
    method.create_weights(layer, *sizes, layer.params_dtype)
    for axis, matrix in enumerate(MATRICES):
        parameters = FP8_BLOCK.parameters(layer, matrix)
        for parameter, share in zip(parameters, (width, width // 128), strict=True):
            parameter.weight_loader = partial(_load_padded, layer, axis, share * layer.moe_tp_size)


def _load_padded(
    layer: Any, axis: int, size: int, param: Tensor, loaded_weight: Tensor, *args: Any, **named: Any
) -> None:
    shape = [*loaded_weight.shape]
    shape[axis] = size
    padded = loaded_weight.new_zeros(shape)
    padded.narrow(axis, 0, loaded_weight.shape[axis]).copy_(loaded_weight)
    layer.weight_loader(param, padded, *args, **named)


def _cut_runners_padding(layer: Any, width: int) -> None:
    """Marlin, which SGLang picks for gpt-oss on Hopper, pads both the hidden and the inner size."""
    shapes = (2 * width, layer.hidden_size), (layer.hidden_size, width)
    for matrix, (rows, columns) in zip(MATRICES, shapes, strict=True):
        data, scale = MXFP4.parameters(layer, matrix)
        bias = getattr(layer, f"{matrix}_weight_bias")
        data.data = data.data[:, :rows, : columns // 2].contiguous()
        scale.data = scale.data[:, :rows, : columns // 32].contiguous()
        bias.data = bias.data[:, :rows].contiguous()


def _drop_reordering_tables(layer: Any) -> None:
    """SGLang makes them for every checkpoint, and frees them when it prepares Marlin's weights."""
    for name, table in layer.named_parameters():
        if "g_idx" in name:
            table.data = table.new_empty(len(table), 0)
