"""The caches of sparse attention and of its indexer, written byte by byte as the engines do."""

import math

import torch

from support.memory import FP8, GUARD, randn

RECORD_BYTES = {"ds-v3.2": 656, "ds-v4": 584}
# What the width of the queries may be for each format.
FORMS = [(None, 576), (None, 512), ("ds-v3.2", 576), ("ds-v3.2", 512), ("ds-v4", 512)]


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def quantise(x, group, *, power_of_two=False):
    """Returns e4m3 codes, a float32 scale for each group, and their product in float64."""
    groups = x.float().unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True) / 448
    if power_of_two:
        scales = torch.exp2(torch.ceil(torch.log2(scales)))
    codes = (groups / scales).to(FP8)
    return codes.flatten(-2), scales[..., 0], (codes.double() * scales.double()).flatten(-2)


def place_pages(pages, shape, device, *, gap):
    """Bytes [pages, bytes of one] as `shape`, among bytes that are NaN in every type."""
    count, size = pages.shape
    stride = math.ceil(size / 16) * 16 + gap
    memory = torch.full((count * stride + 2 * GUARD,), 0xFF, dtype=torch.uint8, device=device)
    return memory.as_strided(pages.shape, (stride, 1), GUARD).copy_(pages).unflatten(1, shape)


def latent_cache(
    form, width, pages, page_size, live, device, *, dtype=torch.bfloat16, gap=0, seed=0
):
    """A cache that is NaN outside the slots `live`, and its keys [slots, width] in float64."""
    slots = pages * page_size
    # Each group of columns has a size of its own, so that a wrong scale shows.
    sizes = randn(slots, 9, 1, device="cpu", seed=seed + 1).clamp(-2, 1).exp2()
    x = (randn(slots, 9, 64, device="cpu", seed=seed) * sizes).flatten(1)
    if form is None:
        keys = x[:, :width].to(dtype)
        parts = [as_bytes(keys)]
    elif form == "ds-v3.2":
        codes, scales, values = quantise(x[:, :512], 128)
        keys = torch.cat([values, x[:, 512:]], 1)[:, :width]
        rotary = x[:, 512:] if width == 576 else x[:, 512:] * math.nan
        parts = [torch.cat([*map(as_bytes, (codes, scales, rotary))], 1)]
    else:
        codes, scales, values = quantise(x[:, :448], 64, power_of_two=True)
        keys = torch.cat([values, x[:, 448:512]], 1)
        exponents = torch.nn.functional.pad(scales.log2() + 127, (0, 1), value=255)
        parts = [torch.cat([as_bytes(codes), as_bytes(x[:, 448:512])], 1), exponents.byte()]

    if form and device == "cuda":  # The tensor cores get code * scale in bfloat16.
        keys = keys.float().bfloat16()
    dead = ~torch.isin(torch.arange(slots), live.cpu())
    paged = [p.masked_fill(dead[:, None], 0xFF).view(pages, page_size * p.shape[1]) for p in parts]
    record = sum(part.shape[1] for part in parts)
    cache = place_pages(torch.cat(paged, 1), (page_size, record), device, gap=gap)
    return cache if form else cache.view(dtype), keys.double().to(device)


def indexer_cache(codes, scales, page_size, device, *, gap=0, seed=0):
    """Pages the keys of some sequences in a random order. Returns the cache and its table.

    `codes` has [keys, 128] for each sequence, and `scales` [keys]. Unused slots are NaN, and unused
    entries of the table -1.
    """
    counts = [math.ceil(len(keys) / page_size) for keys in scales]
    pages = sum(counts) + 2
    order = torch.randperm(pages, generator=torch.Generator().manual_seed(seed), dtype=torch.int32)
    table = torch.full((len(counts), max(counts, default=0) + 1), -1, dtype=torch.int32)
    stored = [torch.full((pages * page_size, n), 0xFF, dtype=torch.uint8) for n in (128, 4)]
    for entry, ids in enumerate(order[:-2].split(counts)):
        table[entry, : len(ids)] = ids
        slots = slots_of(table[entry], torch.arange(len(scales[entry])), page_size)
        stored[0][slots] = as_bytes(codes[entry])
        stored[1][slots] = as_bytes(scales[entry].float()[:, None])
    paged = torch.cat([part.view(pages, -1) for part in stored], 1)
    return place_pages(paged, (page_size, 132), device, gap=gap), table.to(device)


def slots_of(table_row, positions, page_size):
    return table_row[positions // page_size].long() * page_size + positions % page_size
