"""The step before `pagewarp.select_keys`, for the engines' layers."""

from torch import Tensor

from pagewarp._core import ops


def quantise_queries(
    q: Tensor,
    weights: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    interleaved: bool,
    weight_scale: float,
) -> tuple[Tensor, Tensor]:
    """Rotates the first columns of each index head, and rounds the head to FP8.

    Args:
        q: [tokens, heads, 128].
        weights: [tokens, heads].
        positions: int64 [tokens]. One outside `cos_sin` gives its token weights of NaN.
        cos_sin: [positions, 2 * pairs]: a row's cosines, then its sines.
        interleaved: Pairs are neighbours, and not the two halves of the rotated columns.
        weight_scale: A factor of every weight.

    Returns:
        The e4m3 queries, and float32 weights that include each head's power-of-two scale.
    """
    arguments = q, weights, positions, cos_sin, interleaved, weight_scale
    result: tuple[Tensor, Tensor] = ops.call(ops.quantise_queries, arguments)
    return result
