"""Dropout's pattern as docs/attention.md words it: a number for each weight, and a threshold."""

import torch
from torch import Tensor

LOW_WORD = 0xFFFFFFFF
PATCH_KEYS = 16


def philox(key: int, counter: list[Tensor], rounds: int = 7) -> list[Tensor]:
    """Philox-4x32. Words are the low halves of int64s, whose products wrap as unsigned ones do."""
    a, b, c, d = torch.broadcast_tensors(*counter)
    for n in range(rounds):
        low_key = (key + n * 0x9E3779B9) & LOW_WORD
        high_key = ((key >> 32) + n * 0xBB67AE85) & LOW_WORD
        of_a, of_c = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = (of_c >> 32 & LOW_WORD) ^ b ^ low_key, (of_a >> 32 & LOW_WORD) ^ d ^ high_key
        b, d = of_c & LOW_WORD, of_a & LOW_WORD
    return [a, b, c, d]


def numbers(seed: int, entry: int, heads: Tensor, queries: Tensor, keys: int) -> Tensor:
    """[heads, queries, keys] of 16 bits each. `heads` and `queries` hold their indices."""
    patches = torch.arange(-(-keys // PATCH_KEYS), device=heads.device)
    counter = [heads.new_tensor(entry), patches, heads[:, None, None], queries[:, None]]
    words = philox(seed, counter)
    places = torch.arange(PATCH_KEYS, device=heads.device, dtype=torch.int32)
    upper = mirrored = torch.zeros((), dtype=torch.int32, device=heads.device)
    for plane in range(8):
        bits = (words[plane // 2] >> 16 * (plane % 2) & 0xFFFF).int()[..., None] >> places & 1
        upper, mirrored = upper + (bits << plane), mirrored + (bits << 7 - plane)
    return (256 * upper + mirrored.roll(8, -1)).flatten(-2)[..., :keys]


def threshold(rate: float) -> int:
    return min(int(rate * 2**16 + 0.5), 2**16 - 1)


def kept(seed: Tensor, rate: float, entry: int, shape: tuple[int, int, int]) -> Tensor:
    """Whether each weight of a sequence is kept. `shape` is its heads, queries and keys."""
    heads, queries = (torch.arange(size, device=seed.device) for size in shape[:2])
    return numbers(int(seed), entry, heads, queries, shape[2]) >= threshold(rate)
