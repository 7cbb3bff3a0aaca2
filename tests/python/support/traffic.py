"""Four requests that an engine serves step by step, and what attention should give them."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from support.reference import Expected, expect

CONTEXT = 256
# The new tokens of each request: prompts, a mixed step, decoding, drafts, and fewer requests.
STEPS = [(150, 1, 17, 0), (1, 1, 40, 33), (1, 1, 1, 1), (4, 4, 4, 4), (0, 1, 0, 1)]


@dataclass
class Batch:
    rows: list[int]
    queries: list[int]
    lengths: list[int]
    slots: torch.Tensor
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor

    @property
    def offsets(self):
        return [0, *accumulate(self.queries)]


class Traffic:
    """Both engines keep page 0 for padding. With `latent`, values are the keys' first columns."""

    def __init__(self, device, page, *, heads=(8, 2), widths=(64, 64), latent=False):
        torch.manual_seed(0)
        self.page, self.heads, self.widths = page, heads, widths
        self.pages = 1 + 4 * CONTEXT // page
        self.table = (1 + torch.randperm(self.pages - 1)).view(4, -1).int().to(device)
        places = torch.arange(page, device=device)
        self.slots = (self.table[..., None] * page + places).flatten(1)
        self._shapes = (heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1])
        columns = sum(count * width for count, width in self._shapes)
        self._projected = torch.randn(4, CONTEXT, columns).to(device, torch.bfloat16)
        self._latent, self._lengths = latent, [0] * 4

    def advance(self, counts):
        rows = [row for row, count in enumerate(counts) if count]
        spans = [(row, slice(self._lengths[row], self._lengths[row] + counts[row])) for row in rows]
        self._lengths = [sum(pair) for pair in zip(self._lengths, counts, strict=True)]
        return Batch(
            rows,
            [counts[row] for row in rows],
            [self._lengths[row] for row in rows],
            torch.cat([self.slots[span] for span in spans]),
            *self._split(torch.cat([self._projected[span] for span in spans])),
        )

    def check(self, batch, out, descales=None, trees=None, flexes=None, **options):
        """`descales` are those of an FP8 cache. Each request may have its words, or its `Flex`."""
        parts = []
        for index, row in enumerate(batch.rows):
            queries = batch.queries[index]
            q, k, v = self._split(self._projected[row, : batch.lengths[index]])
            if descales is not None:
                q, k, v = q.double(), *map(_through_fp8, (k, v), descales)
            if trees is not None:
                options["tree"] = trees[index], 0
            if flexes is not None:
                options["flex"] = flexes[index]
            parts.append(expect(q[-queries:], k, v, dtype=torch.bfloat16, **options))
        expected = Expected.join(parts)
        out = out[: len(batch.q)].view(expected.out.shape)
        (expected.check if descales is None else expected.check_relative)(out)

    def _split(self, projected):
        """As in a model, the three are columns of one product."""
        parts = projected.split([count * width for count, width in self._shapes], -1)
        q, k, v = (x.unflatten(-1, shape) for x, shape in zip(parts, self._shapes, strict=True))
        return q, k, k[..., : self.widths[1]] if self._latent else v


def _through_fp8(tokens, descale):
    descale = descale.view(-1, 1)
    return (tokens.float() / descale).to(torch.float8_e4m3fn).double() * descale


def padded(tensor, rows, value):
    return torch.cat([tensor, tensor.new_full((rows - len(tensor), *tensor.shape[1:]), value)])


def replayable(function, device):
    """`function` as a CUDA graph's replay, which returns the same tensor each time."""
    if device == "cpu":
        return function
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()

    def replay():
        graph.replay()
        return result

    return replay
