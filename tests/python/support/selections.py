"""Calls of `pagewarp.select_keys`, checked against a sort of float64 scores."""

import itertools

import torch

import pagewarp
from support.memory import FP8, int32, randn, small_integers
from support.records import indexer_cache, quantise, slots_of

UNWRITTEN = -7


class Selection:
    """Packed queries, with `lengths` giving each sequence's (queries, keys).

    With `exact`, all inputs are small integers. Every score is then exact in float32, many are
    equal, and a row has one right answer.
    """

    def __init__(
        self, device, lengths, top, *, heads=32, page_size=64, exact=False, gap=0, spare=0, seed=0
    ):
        self.device, self.lengths, self.exact, self.page_size = device, lengths, exact, page_size
        offsets = [*itertools.accumulate((queries for queries, _ in lengths), initial=spare)]
        rows, counts = offsets[-1] + spare, [keys for _, keys in lengths]
        draw = small_integers if exact else randn
        q, k, weights, sizes = (
            draw(*shape, device="cpu", dtype=torch.float32, seed=4 * seed + n)
            for n, shape in enumerate(
                [(rows, heads, 128), (sum(counts), 128), (rows, heads), (sum(counts), 1)]
            )
        )
        codes, scales = (k.to(FP8), sizes.abs()) if exact else quantise(k * sizes.exp(), 128)[:2]
        self.codes, self.scales = codes.split(counts), scales[:, 0].split(counts)
        cache, table = indexer_cache(self.codes, self.scales, page_size, device, gap=gap, seed=seed)
        self.arguments = {
            "q": q.to(FP8).to(device),
            "cache": cache,
            "weights": weights.to(device),
            "top": top,
            "page_table": table,
            "seqused_k": int32(counts, device),
            "cu_seqlens_q": int32(offsets, device),
        }
        # Each row's sequence and visible keys. The spare rows see none.
        seen = [(n, k - q + i + 1) for n, (q, k) in enumerate(lengths) for i in range(q)]
        self.rows = [(0, 0)] * spare + seen + [(0, 0)] * spare

    def pass_row_lengths(self, visible):
        self.rows = [(entry, keys) for (entry, _), keys in zip(self.rows, visible, strict=True)]
        self.arguments |= {"seqused_k": None, "row_lengths": int32(visible, self.device)}

    def run(self, **changes):
        return pagewarp.select_keys(**self.arguments | changes)

    def scores(self, row):
        entry, visible = self.rows[row][0], max(self.rows[row][1], 0)
        q, weights = (self.arguments[name][row].cpu().double() for name in ("q", "weights"))
        products = q @ self.codes[entry][:visible].double().T
        return weights @ products.relu() * self.scales[entry][:visible].double()

    def check(self):
        """Right as positions and as slots, within its buffer, and repeatable."""
        top = self.arguments["top"]
        wider = torch.full((len(self.rows), top + 3), UNWRITTEN, device=self.device).int()
        positions = self.run(return_positions=True, out=wider[:, 1:-2]).cpu()
        assert (wider[:, [0, -2, -1]] == UNWRITTEN).all()
        assert torch.equal(self.run(return_positions=True).cpu(), positions)
        slots, table = self.run().cpu(), self.arguments["page_table"].cpu()
        assert (slots.shape, slots.dtype) == (positions.shape, torch.int32)

        for row, (entry, _) in enumerate(self.rows):
            scores = self.scores(row)
            count = min(top, len(scores))
            assert (positions[row, count:] == -1).all()
            assert (slots[row, count:] == -1).all()
            kept = positions[row, :count].long()
            self._check_kept(kept, scores)
            expected = slots_of(table[entry], kept, self.page_size)
            assert sorted(slots[row, :count].tolist()) == sorted(expected.tolist())
        return positions

    def _check_kept(self, kept, scores):
        if self.exact:
            best = scores.sort(descending=True, stable=True).indices[: len(kept)]
            assert sorted(kept.tolist()) == sorted(best.tolist())
            return
        is_kept = torch.isin(torch.arange(len(scores)), kept)
        assert is_kept.sum() == len(kept)
        # Only rounding may swap two keys: float32's, or that of the FP8 tensor cores' 14 bits.
        rounding = 2**-12 if self.device == "cuda" else 2**-18
        if not is_kept.all():
            assert scores[~is_kept].max() - scores[is_kept].min() <= rounding * scores.abs().max()


def select_by_scale(scores, top, device, *, rows=1):
    """Rows whose every product is 1, so that a key's score is its scale. Returns positions."""
    one = torch.eye(1, 128).to(FP8)
    cache, table = indexer_cache([one.expand(len(scores), 128)], [scores], 64, device)
    return pagewarp.select_keys(
        one.repeat(1, rows, 1, 1).to(device),
        cache,
        torch.ones(1, rows, 1, device=device),
        top,
        page_table=table,
        row_lengths=int32([[len(scores)] * rows], device),
        return_positions=True,
    )[0]
