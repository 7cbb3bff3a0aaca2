"""A batch of sequences, laid out in memory in any way that pagewarp reads, and checked.

Whatever the contract says is never read holds NaN, and table entries that are never followed -1.
"""

import itertools
import math
import random
from dataclasses import dataclass, replace
from functools import cached_property

import torch

import pagewarp
from pagewarp._core import ops
from support import masks, philox
from support.memory import FP8, GUARD, Guarded, bits_of, int32, randn, same_bits
from support.reference import Expected, Flex, as_rows, expect

# The (key, value) widths that have a GPU kernel. Every other pair is padded up to one of them.
KERNEL_WIDTHS = [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256), (320, 320)]
DESCALES = "q_descale", "k_descale", "v_descale"
LEAST_SAVED_BYTES = 128 << 20  # For a GPU to give `shared_prefix_len` a pass of its own.


@dataclass(frozen=True)
class Case:
    lengths: tuple  # (queries, keys) of each sequence
    heads: tuple = (4, 2)  # of queries, and of keys and values
    widths: tuple = (64, 64)  # of keys, and of values

    queries: str = "packed"  # or "dense"
    keys: str | int = "packed"  # or "dense", or a page size
    strides: str = "compact"  # a style of `strides_for`, or "halves": K and V share a row
    spare: int = 0  # unused slots after each sequence, and around the packed ones
    left_pad: int = 0  # the first sequence's; the others get up to as much
    batch_idx: bool = False  # reach the cache's rows through `cache_batch_idx`
    guard: int = GUARD

    causal: bool = False
    window: tuple = (-1, -1)
    chunk: int = 0
    scale: float | None = None
    softcap: float = 0.0
    sinks: str | None = None  # "float32", or "as_q"
    sm_margin: int = 0
    max_seqlen_q: int = 0
    shared_prefix_len: int = 0
    families: tuple = ()  # (sequences, first keys that they share), for `find_prefixes` to find
    batch_invariant: bool = False
    seed: int = 0

    fp8: str | None = None  # "cache", or "all" for the queries too
    descales: str | None = None  # one for each "tensor", each of its "heads", or its "entries" too
    # V is the first columns of K, whose whole width is `widths[0]`. The call is "native", or has a
    # `qv` and is made of "slices" of the same rows or of "separate" tensors.
    latent: str | None = None
    tree: bool = False
    tree_keys: int = 0
    blocks: tuple | None = None  # `block_size`, and a token's lists and the entries of each

    mask: masks.MaskSpec | None = None
    alibi: str | None = None  # a slope for each of the "heads", or of the "entries" too
    dropout: float = 0.0

    def first_live_key(self, queries, keys):
        """The keys before this one are outside every query's window or chunk."""
        position = keys - queries
        if queries == 0:
            return keys
        by_window = position - self.window[0] if self.window[0] >= 0 else 0
        by_chunk = position - position % self.chunk if self.chunk else 0
        return max(0, by_window, by_chunk)

    def sharers(self):
        """(sequences, keys) of each prefix, shortest first. Shorter sequences share nothing."""
        prefix = self.shared_prefix_len
        told = [n for n, (q, k) in enumerate(self.lengths) if prefix and q and k - q >= prefix]
        return sorted([*self.families, *[(told, prefix)] * bool(told)], key=lambda pair: pair[1])

    def can_share(self):
        """Whether `shared_prefix_len` holds a block of any kernel, and no option is in its way."""
        obstacles = self.window[0] >= 0, self.chunk, self.left_pad, self.descales == "entries"
        is_flex = self.mask or self.alibi or self.dropout
        is_alike = not (any(obstacles) or self.batch_invariant or self.blocks or is_flex)
        return is_alike and self.shared_prefix_len >= 128 and len(self.lengths) > 1

    def worth_sharing(self):
        """With enough sequences of no keys, before the last one, for a GPU to share the prefix."""
        columns = self.widths[0] if self.latent else sum(self.widths)
        prefix_bytes = self.shared_prefix_len * self.heads[1] * columns * (1 if self.fp8 else 2)
        missing = 1 + math.ceil(LEAST_SAVED_BYTES / prefix_bytes) - len(self.lengths)
        if missing <= 0:
            return self
        counts, hint = [queries for queries, _ in self.lengths], self.max_seqlen_q
        rows = sum(counts) + self.spare * (len(counts) + 1)
        if self.queries == "packed" and not hint and rows > len(counts):
            hint = rows  # With fewer rows than sequences, the batch would pass for one of decoding.
        empty = max(counts) if self.queries == "dense" else 0, 0
        lengths = *self.lengths[:-1], *[empty] * missing, self.lengths[-1]
        return replace(self, lengths=lengths, max_seqlen_q=hint)

    def draw(self, device, dtype):
        """Random q, k and v with the sequences one after another. The layout has no part in it."""
        queries, keys = map(sum, zip(*self.lengths, strict=True))
        shapes = (
            (queries, self.heads[0], self.widths[0]),
            (keys, self.heads[1], self.widths[0]),
            (keys, self.heads[1], self.widths[1]),
        )
        q, k, v = (
            randn(*shape, device=device, dtype=dtype, seed=4 * self.seed + n)
            for n, shape in enumerate(shapes)
        )
        if self.descales:  # Which are about a quarter.
            q, k, v = 4 * q, 4 * k, 4 * v
        if self.fp8:
            q, k, v = q.to(FP8) if self.fp8 == "all" else q, k.to(FP8), v.to(FP8)
        return [q, k, k[..., : self.widths[1]] if self.latent else v]

    def draw_descales(self, device):
        """Those of q, k and v, in three of the forms that a descale may take."""
        batch, heads = len(self.lengths), self.heads[1]
        generator = torch.Generator().manual_seed(self.seed)
        draws = (0.15 + 0.2 * torch.rand(3, heads, batch, generator=generator)).to(device)
        if self.descales == "tensor":
            q, k, v = draws[:, 0, 0]
            return q, k[None], v.expand(batch, heads)
        if self.descales == "heads":
            return draws[:, None, :, 0].expand(3, batch, heads).unbind()
        return draws[0].T, draws[1].T.contiguous(), draws[2].T

    def draw_words(self, device):
        """Each sequence's tree mask, which its batch has no part in. Its second word is 0."""
        words = []
        for queries, keys in self.lengths:
            generator = torch.Generator().manual_seed(queries + keys)
            halves = torch.randint(2**32, (queries, 2), generator=generator).to(torch.int32)
            halves[1:2] = 0
            words.append(halves.view(torch.int64)[:, 0].to(device))
        return words

    def draw_blocks(self, device):
        """Each sequence's lists. Some entries are -1, and some name blocks past its keys."""
        size, lists, top = self.blocks
        drawn = []
        for queries, keys in self.lengths:
            generator = torch.Generator().manual_seed(queries + keys)
            choices = max(top, keys // size) + 3
            order = torch.rand(queries, lists, choices, generator=generator).argsort()
            drawn.append((order[..., :top] - 1).int().to(device))
        return drawn

    def draw_slopes(self, device):
        """From 1/256 to 1/2, as models have them, in no order and with gaps."""
        generator = torch.Generator().manual_seed(self.seed)
        draws = torch.rand(self.heads[0], len(self.lengths), generator=generator)
        slopes = (2 ** (-1 - 7 * draws)).to(device).T
        return slopes[0] if self.alibi == "heads" else slopes

    def draw_seed(self, device):
        """It is negative, and both its halves count."""
        return torch.tensor([-0x1234_5678_9ABC_DEF1 - self.seed], device=device)


class Call:
    """The arguments of `pagewarp.attention` for a case, with `values` or random q, k and v.

    On a GPU, a case with a prefix to share is padded until it takes both passes.
    """

    def __init__(self, case, device, dtype=torch.bfloat16, values=None, sinks=None):
        if device == "cuda" and case.can_share():
            case = case.worth_sharing()
        self.case, self.device, self.dtype = case, device, dtype
        self.values = values or case.draw(device, dtype)
        self.query_counts, self.key_counts = map(list, zip(*case.lengths, strict=True))
        self.random = random.Random(case.seed)
        for keys, (sharers, length) in itertools.product(self.values[1:], case.sharers()):
            first, *others = (keys.split(self.key_counts)[n] for n in sharers)
            for other in others:
                other[:length] = first[:length]
        if case.sinks:
            sinks_dtype = torch.float32 if case.sinks == "float32" else dtype
            sinks = 3 * randn(case.heads[0], device=device, dtype=sinks_dtype, seed=case.seed + 99)

        names = "causal", "window", "chunk", "scale", "softcap"
        self.options = {name: getattr(case, name) for name in names} | {"sinks": sinks}
        names = "sm_margin", "max_seqlen_q", "shared_prefix_len", "batch_invariant"
        self.arguments = self.options | {name: getattr(case, name) for name in names}
        self._place_queries()
        self.mask = case.mask and self._draw_mask()
        self._place_keys()
        if case.mask:
            self._pass_mask()
        if case.alibi:
            self.arguments["alibi_slopes"] = case.draw_slopes(device)
        if case.dropout:
            self.arguments |= {"dropout": case.dropout, "dropout_seed": case.draw_seed(device)}
        if case.families:
            self.arguments["prefixes"] = self.find_prefixes()
        if case.descales:
            self.arguments |= zip(DESCALES, case.draw_descales(device), strict=True)
        if case.tree:
            self.pass_tree(case.draw_words(device))
        if case.blocks:
            self.pass_blocks(case.draw_blocks(device), case.blocks[0])
        if case.latent in ("slices", "separate"):
            self._split_latent()
        if device == "cuda" and case.shared_prefix_len:
            assert ("on the shared prefix" in self.describe()) == case.can_share()

    def pass_tree(self, words):
        """`words` has a tensor for each sequence."""
        self.words, shape = words, self.arguments["q"].shape[:-2]
        step = 2 if self.case.strides == "gaps" else 1
        mask = torch.zeros(math.prod(shape) * step, dtype=torch.int64, device=self.device)[::step]
        mask[self.query_rows] = torch.cat(words)
        self.arguments |= {"tree_mask": mask.view(shape), "tree_keys": self.case.tree_keys}

    def pass_blocks(self, lists, size):
        """`lists` has a tensor for each sequence. Unused rows list the first block."""
        self.lists, tokens, joined = lists, self.arguments["q"].shape[:-2], torch.cat(lists)
        indices = joined.new_zeros(math.prod(tokens), *joined.shape[1:])
        indices[self.query_rows] = joined
        indices = indices.unflatten(0, tokens)
        if self.case.strides == "head_major":
            indices = indices.transpose(-2, -3).contiguous().transpose(-2, -3)
        self.arguments |= {"block_indices": indices, "block_size": size}

    @cached_property
    def flexes(self):
        """What the reference needs to know of each sequence's mask, ALiBi and dropout."""
        case, given, flexes = self.case, self.arguments, []
        for entry, (queries, keys) in enumerate(case.lengths):
            shown = slopes = kept = None
            if self.mask:
                shown = masks.shown_by(self.mask.to(self.device), entry)[:, :queries, :keys]
            if case.alibi:
                slopes = given["alibi_slopes"].expand(len(case.lengths), -1)[entry]
            if case.dropout:
                shape = case.heads[0], queries, keys
                kept = philox.kept(given["dropout_seed"], case.dropout, entry, shape)
            flexes.append(Flex(shown, slopes, kept, case.dropout))
        return flexes

    def find_prefixes(self, **options):
        given = self.arguments
        return pagewarp.find_prefixes(
            given["page_table"],
            given["seqused_k"],
            self.case.keys,
            cu_seqlens_q=given.get("cu_seqlens_q"),
            cache_batch_idx=given.get("cache_batch_idx"),
            queries=max(self.query_counts),
            **options,
        )

    def run(self, **changes):
        return pagewarp.attention(**self.arguments | changes)

    def describe(self):
        return ops.kernel_name(**self.arguments)

    def blank_out(self):
        return self.blank(*self.arguments["q"].shape[:-1], self.case.widths[1])

    def live_rows(self, out, lse):
        """The results of the queries in use, one after another."""
        return [rows[self.query_rows] for rows in as_rows(out, lse)]

    def expected(self):
        """For every row of `q`, in use or not."""
        q, k, v = (x.double() if self.case.fp8 else x for x in self.values)
        sequences = q.split(self.query_counts), k.split(self.key_counts), v.split(self.key_counts)
        options = self.options | {"dtype": self.dtype, "fp8_sums": self._has_fp8_sums()}
        parts = []
        for entry, tensors in enumerate(zip(*sequences, strict=True)):
            tree = (self.words[entry], self.case.tree_keys) if self.case.tree else None
            blocks = self.case.blocks and (self.lists[entry], self.case.blocks[0], self.pads[entry])
            own = {"tree": tree, "blocks": blocks, "flex": self.flexes[entry]}
            parts.append(expect(*self._descaled(tensors, entry), **options, **own))
        unused = expect(q.new_zeros(1, *q.shape[1:]), k[:0], v[:0], **options)

        source = torch.full((math.prod(self.arguments["q"].shape[:-2]),), len(q), device=q.device)
        source[self.query_rows] = torch.arange(len(q), device=q.device)
        joined = Expected.join([*parts, unused])
        return Expected(*(column[source] for column in vars(joined).values()))

    def check(self):
        """Right, within its buffer, and repeatable. Returns the results."""
        guarded = self.blank_out()
        out, lse = self.run(out=guarded.tensor, return_lse=True)
        assert out is guarded.tensor
        self.check_results(out, lse)
        guarded.assert_intact()
        assert same_bits(self.run(), out), "a second call, without the LSE, gave other bits"
        return out, lse

    def check_results(self, out, lse):
        expected, (out, lse) = self.expected(), as_rows(out, lse)
        if self.case.fp8:
            expected.check_relative(out)
        if self._has_fp8_sums():
            expected.check_lse(lse)
        else:
            expected.check(out, lse)

    def blank(self, *shape, dtype=None):
        style = "compact" if self.case.strides == "halves" else self.case.strides
        return Guarded(shape, self.device, dtype or self.dtype, style, self.case.guard)

    def _has_fp8_sums(self):
        return self.case.fp8 == "all" and self.values[0].is_cuda

    def _descaled(self, tensors, entry):
        batch, heads, real = len(self.key_counts), self.case.heads[1], []
        for name, tensor in zip(DESCALES, tensors, strict=True):
            if (descale := self.arguments.get(name)) is not None:
                factors = descale.expand(batch, heads)[entry]
                tensor = tensor * factors.repeat_interleave(tensor.shape[1] // heads)[:, None]
            real.append(tensor)
        q, k, v = real
        if "qv" in self.arguments:  # It meets the values, which have a descale of their own.
            k = torch.cat([v, k[..., v.shape[-1] :]], -1)
        return q, k, v

    def _split_latent(self):
        arguments, width = self.arguments, self.case.widths[1]
        q, k = arguments["q"], arguments["k"]
        arguments |= {"qv": q[..., :width], "q": q[..., width:], "k": k[..., width:]}
        if self.case.latent == "separate":
            for name in "q", "qv", "k", "v":
                part = arguments[name]
                arguments[name] = self.blank(*part.shape, dtype=part.dtype).tensor.copy_(part)

    def _draw_mask(self):
        """With a row for each query of a sequence, even if the call gets one for each token."""
        case, q = self.case, self.arguments["q"]
        queries = q.shape[1] if q.dim() == 4 else max(self.query_counts)
        return case.mask.draw(case.lengths, case.heads[0], queries, max(self.key_counts), case.seed)

    def _pass_mask(self):
        mask = self.mask.to(self.device)
        if self.case.mask.varies == "token":
            rows = [x[:, :n] for x, n in zip(mask.intervals, self.query_counts, strict=True)]
            # A token that is not in use has a row that shows everything.
            ends = int32([0, mask.keys], self.device)
            intervals = ends.repeat(len(rows[0]), len(self.arguments["q"]), rows[0].shape[-1] // 2)
            intervals[:, self.query_rows] = torch.cat(rows, 1)
            mask = replace(mask, intervals=intervals)
        self.arguments["mask"] = masks.with_gaps(mask) if self.case.mask.gaps else mask

    def _is_seen(self):
        """For the keys of one sequence after another: whether the mask leaves it alive."""
        seen = masks.unpack_bits(self.mask.seen).expand(len(self.key_counts), -1)
        return torch.cat([row[:keys] for row, keys in zip(seen, self.key_counts, strict=True)])

    def _pass_vector(self, name, values):
        self.arguments[name] = int32(values, self.device)

    def _indices(self, runs):
        """The integers of each (begin, end), one run after another."""
        return torch.cat([torch.arange(begin, end) for begin, end in runs])

    def _pack(self, name, used):
        """Passes offsets that hold `used` slots each. Returns the starts and the total size."""
        spare = self.case.spare
        offsets = list(itertools.accumulate((n + spare for n in used), initial=spare))
        self._pass_vector(name, offsets)
        return offsets[:-1], offsets[-1] + spare

    def _place_queries(self):
        case, counts, values = self.case, self.query_counts, self.values[0]
        if case.queries == "packed":
            starts, total = self._pack("cu_seqlens_q", counts)
            q = self.blank(total, *values.shape[1:], dtype=values.dtype).tensor
            has_unused = case.spare > 0
        else:
            capacity = max(counts) + case.spare
            starts = [entry * capacity for entry in range(len(counts))]
            q = self.blank(len(counts), capacity, *values.shape[1:], dtype=values.dtype).tensor
            has_unused = min(counts) < capacity
        if has_unused:
            self._pass_vector("seqused_q", counts)

        rows = self._indices((s, s + n) for s, n in zip(starts, counts, strict=True))
        self.query_rows = rows = rows.to(self.device)
        bits_of(q)[(rows,) if q.dim() == 3 else _divide(rows, q.shape[1])] = bits_of(values)
        self.arguments["q"] = q

    def _place_keys(self):
        case, batch = self.case, len(self.key_counts)
        pads = [case.left_pad] + [self.random.randint(0, case.left_pad) for _ in range(batch - 1)]
        self.pads, used = (
            pads,
            [pad + count for pad, count in zip(pads, self.key_counts, strict=True)],
        )
        if case.left_pad:
            self._pass_vector("cache_leftpad", pads)

        # Each sequence starts at some place on one long axis of virtual slots.
        if case.keys == "packed":
            starts, total = self._pack("cu_seqlens_k", used)
            shape, has_unused = (total,), case.spare > 0
        else:
            rows, row_count = range(batch), batch
            if case.batch_idx:
                rows, row_count = self.random.sample(range(batch + 2), batch), batch + 2
                self._pass_vector("cache_batch_idx", rows)
            capacity = max(used) + case.spare
            if case.keys != "dense":
                capacity = max(1, -(-capacity // case.keys)) * case.keys
            starts = [row * capacity for row in rows]
            shape, has_unused = (row_count, capacity), case.keys != "dense" or min(used) < capacity
        if has_unused:
            self._pass_vector("seqused_k", used)

        live = [(case.first_live_key(*lengths), lengths[1]) for lengths in case.lengths]
        sources = itertools.accumulate(self.key_counts[:-1], initial=0)
        targets = [start + pad for start, pad in zip(starts, pads, strict=True)]
        source, slots = (
            self._indices((at + a, at + b) for at, (a, b) in zip(origins, live, strict=True))
            for origins in (sources, targets)
        )
        if isinstance(case.keys, int):
            shape, slots = self._paginate(shape, slots, rows)
        if self.mask and self.mask.seen is not None:
            alive = self._is_seen()[source]
            source, slots = source[alive], slots[alive]
        self._store_keys(shape, source.to(self.device), slots.to(self.device))

    def _paginate(self, shape, slots, rows):
        """Passes a shuffled table for the virtual `slots`. Returns the pool's shape and slots."""
        size = self.case.keys
        owners = torch.arange(shape[0] * shape[1] // size).view(shape[0], -1)
        for sequences, length in self.case.sharers():
            sharers, shared = [rows[n] for n in sequences], length // size
            owners[sharers, :shared] = owners[sharers[0], :shared].clone()
        entries, entry_of_slot = owners.view(-1)[slots // size].unique(return_inverse=True)
        pages = len(entries) + 2
        ids = torch.randperm(pages, generator=torch.Generator().manual_seed(self.case.seed))
        table = torch.full((shape[0], shape[1] // size), -1)
        table.view(-1)[slots // size] = ids[entry_of_slot]

        margin = 3 if self.case.strides == "gaps" else 0
        wider = int32(torch.nn.functional.pad(table, (margin, 0), value=-1), self.device)
        self.arguments["page_table"] = wider[:, margin:]
        return (pages, size), ids[entry_of_slot] * size + slots % size

    def _store_keys(self, shape, source, slots):
        heads, widths, dtype = self.case.heads[1], self.case.widths, self.values[1].dtype
        if self.case.latent:
            k = self.blank(*shape, heads, widths[0], dtype=dtype).tensor
            tensors = k, k[..., : widths[1]]
        elif self.case.strides == "halves":
            tensors = self.blank(*shape, heads, sum(widths), dtype=dtype).tensor.split(widths, -1)
        else:
            tensors = [self.blank(*shape, heads, width, dtype=dtype).tensor for width in widths]
        self.live_keys, self.key_slots = source, slots
        place = (slots,) if len(shape) == 1 else _divide(slots, shape[1])
        for name, tensor, values in zip("kv", tensors, self.values[1:], strict=True):
            bits_of(tensor)[place] = bits_of(values)[source]
            self.arguments[name] = tensor


def _divide(indices, size):
    return indices // max(size, 1), indices % max(size, 1)


def check(case, device, dtype=torch.bfloat16):
    return Call(case, device, dtype).check()
