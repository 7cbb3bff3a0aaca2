"""Tensors for tests: seeded contents, chosen strides, and NaN all around them."""

import math

import torch

GUARD = 4096  # elements
FP8 = torch.float8_e4m3fn


def randn(*shape, device, dtype=torch.bfloat16, seed=0):
    """Drawn on the CPU, so that both back ends are tested on the same numbers."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, generator=generator).to(dtype).to(device)


def random_qkv(q_shape, kv_shape, device, dtype=torch.bfloat16):
    shapes = q_shape, kv_shape, kv_shape
    return [randn(*shape, device=device, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]


def small_integers(*shape, device, dtype=torch.bfloat16, seed=0):
    """From -3 to 3, so that sums and products are exact in every type."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-3, 4, shape, generator=generator, dtype=torch.int8).to(device).to(dtype)


def int32(values, device):
    return torch.as_tensor(values, dtype=torch.int32).to(device)


def bits_of(tensor):
    """An integer view, which PyTorch can index and compare as it cannot every FP8 tensor."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(bits_of(a), bits_of(b))


def poison_free_memory(device):
    """The next call's workspace comes from these bytes, which are NaN as floats and -1 as ints."""
    if device == "cuda":
        torch.cuda.empty_cache()
        sizes = [2**n for n in range(9, 26) for _ in range(4)]
        blocks = [torch.full((n,), 0xFF, dtype=torch.uint8, device=device) for n in sizes]
        del blocks


def strides_for(shape, style, gap=8):
    """Strides of a [..., tokens, heads, width] tensor.

    compact      row-major
    head_major   heads outside tokens, as PyTorch's attention has them
    gaps         unused elements after every row, token and page
    odd_units    compact, but an axis of size 1 has a stride that nothing could use
    """
    rank = len(shape)
    inner_first = list(reversed(range(rank - 1)))
    if style == "head_major":
        inner_first[:2] = inner_first[1::-1]
    strides, span = [1] * rank, shape[-1]
    for axis in inner_first:
        strides[axis] = span + (gap if style == "gaps" else 0)
        span = strides[axis] * max(shape[axis], 1)
        if style == "odd_units" and shape[axis] == 1:
            strides[axis] = 3
    return strides


class Guarded:
    """A tensor full of NaN, in the middle of a buffer full of NaN."""

    def __init__(
        self, shape, device, dtype=torch.bfloat16, style="compact", guard=GUARD, strides=None
    ):
        strides = strides or strides_for(shape, style, 16 if dtype == FP8 else 8)
        span = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
        self._buffer = torch.full((span + 2 * guard,), math.nan, dtype=dtype, device=device)
        self.tensor = self._buffer.as_strided(shape, strides, guard)

    def assert_intact(self):
        """Nothing outside the tensor was written."""
        rest, blank = self._buffer.clone(), torch.full_like(self._buffer, math.nan)
        place = self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset()
        rest.as_strided(*place).copy_(blank.as_strided(*place))
        assert same_bits(rest, blank), "memory outside the tensor was written"
