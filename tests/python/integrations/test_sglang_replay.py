"""SGLang 1.0's layouts and call shapes, through the part of its back end that needs no SGLang."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from pagewarp.integrations._image_ranges import ImageRange, StepImages
from pagewarp.integrations.sglang.layer import append, attend, paged
from pagewarp.integrations.sglang.steps import GraphBuffers, Requests, later_draft_step, tree_words
from support.reference import Expected, Flex, expect
from support.traffic import STEPS, Traffic, padded, replayable


class Server:
    """One layer and its pool. Row 0 of the requests, and slot 0, are for padding."""

    def __init__(self, traffic, *, order="nhd", descales=None, window=-1, softcap=0.0):
        self.traffic, device = traffic, traffic.table.device
        k_scale, v_scale = descales or (None, None)
        self.layer = SimpleNamespace(
            tp_q_head_num=traffic.heads[0],
            qk_head_dim=traffic.widths[0],
            v_head_dim=traffic.widths[1],
            scaling=0.1,
            logit_cap=softcap,
            sliding_window_size=window,
            k_scale=k_scale,
            v_scale=v_scale,
        )
        pages, page, heads = traffic.pages, traffic.page, traffic.heads[1]
        shape = (pages * page, heads) if order == "nhd" else (pages, heads, page)
        dtype = torch.bfloat16 if descales is None else torch.float8_e4m3fn
        self.caches = [
            paged(torch.full((*shape, width), torch.nan, device=device).to(dtype), page)
            for width in traffic.widths
        ]
        rows = torch.cat([torch.zeros_like(traffic.slots[:1]), traffic.slots])
        self.requests = Requests(rows.int(), page)

    def indices(self, batch, size=0):
        """Rows and lengths. Padding has a length of 1."""
        size, integers = max(size, len(batch.rows)), self.traffic.slots.new_tensor
        return padded(integers(batch.rows) + 1, size, 0), padded(integers(batch.lengths), size, 1)

    def describe(self, batch):
        queries = self.traffic.table.new_tensor(batch.queries)
        return self.requests.step(*self.indices(batch), max(batch.lengths), queries)

    def serve(self, batch, step=None, **options):
        step = step or self.describe(batch)
        q, new = batch.q.flatten(1), (batch.k, batch.v, batch.slots)
        return attend(self.layer, q, *self.caches, step, step.table, new=new, **options)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("page", "order"), [(1, "nhd"), (4, "nhd"), (64, "nhd"), (16, "hnd")])
def test_page_sizes_and_cache_orders(device, page, order, fp8):
    traffic = Traffic(device, page, widths=(128, 128))
    descales = tuple(torch.tensor(value, device=device) for value in (0.03, 0.7)) if fp8 else None
    server = Server(traffic, order=order, descales=descales)
    for batch in map(traffic.advance, STEPS):
        traffic.check(batch, server.serve(batch), descales, causal=True, scale=0.1)


@pytest.mark.parametrize("page", [1, 16])
def test_a_window_pool_with_freed_slots_a_softcap_and_sinks(device, page):
    traffic = Traffic(device, page)
    server = Server(traffic, window=19, softcap=2.0)
    pages = torch.arange(traffic.pages, device=device)
    pages[1:] = pages[1:].flip(0)
    mapping = (pages[:, None] * page + torch.arange(page, device=device)).flatten()
    server.requests.to_window_slots = mapping.__getitem__
    sinks = torch.randn(8).to(device)
    for batch in map(traffic.advance, STEPS):
        step = GraphBuffers(server.requests, 4, 0).hold(server.describe(batch))
        append(server.layer, batch.k, batch.v, *server.caches, mapping[batch.slots])
        out = attend(server.layer, batch.q, *server.caches, step, step.window_table, sinks=sinks)
        traffic.check(batch, out, causal=True, scale=0.1, window=(19, 0), softcap=2.0, sinks=sinks)
        for row, length in zip(batch.rows, batch.lengths, strict=True):
            mapping[traffic.slots[row, : max(0, length - 19) // page * page]] = 0


@pytest.mark.parametrize("page", [1, 16])
def test_chunked_attention(device, page):
    traffic = Traffic(device, page)
    server = Server(traffic)
    for batch in map(traffic.advance, STEPS):
        traffic.check(batch, server.serve(batch, chunk=48), causal=True, scale=0.1, chunk=48)


@pytest.mark.parametrize("page", [1, 16])
def test_alibi(device, page):
    traffic = Traffic(device, page)
    server, slopes = Server(traffic), 2.0 ** -torch.arange(1, 9, device=device)
    for batch in map(traffic.advance, STEPS):
        out, flexes = server.serve(batch, alibi_slopes=slopes), [Flex(slopes=slopes)] * 4
        traffic.check(batch, out, flexes=flexes, causal=True, scale=0.1)


@pytest.mark.parametrize("page", [1, 16])
def test_image_ranges(device, page):
    traffic = Traffic(device, page)
    server, batch = Server(traffic), traffic.advance(STEPS[0])
    ranges = [ImageRange(0, 3, 40), ImageRange(0, 100, 149), ImageRange(2, 0, 9)]
    step = server.describe(batch)
    step.images = StepImages(ranges, step.offsets, step.lengths, max(batch.lengths))
    shown = [torch.ones(1, n, n, dtype=torch.bool, device=device).tril() for n in batch.lengths]
    for request, begin, end in ranges:
        shown[request][:, begin:end, begin:end] = True
    traffic.check(batch, server.serve(batch, step), flexes=[*map(Flex, shown)], scale=0.1)


@pytest.mark.parametrize("page", [1, 64])
def test_latent_attention(device, page):
    traffic = Traffic(device, page, heads=(16, 1), widths=(576, 512), latent=True)
    server = Server(traffic)
    server.caches[1] = server.caches[0][..., :512]
    for batch in map(traffic.advance, STEPS):
        step = server.describe(batch)
        append(server.layer, batch.k, batch.v, *server.caches, batch.slots, is_latent=True)
        out = attend(server.layer, batch.q, *server.caches, step, step.table, is_latent=True)
        traffic.check(batch, out, causal=True, scale=0.1)


@pytest.mark.parametrize("page", [1, 64])
def test_latent_attention_in_parts_and_into_a_given_output(device, page):
    traffic = Traffic(device, page, heads=(16, 1), widths=(576, 512), latent=True)
    server = Server(traffic)
    caches = server.caches[0], server.caches[0][..., :512]
    for batch in map(traffic.advance, STEPS):
        step, out = server.describe(batch), batch.q.new_empty(len(batch.q), 16 * 512)
        q, q_rope = batch.q.split(512, -1)
        q = q.transpose(0, 1).contiguous().transpose(0, 1)  # As a product for each head leaves it.
        k, k_rope = (x.contiguous() for x in batch.k.split(512, -1))
        append(server.layer, k, k, *caches, batch.slots, is_latent=True, k_rope=k_rope)
        attend(server.layer, q, *caches, step, step.table, is_latent=True, q_rope=q_rope, out=out)
        traffic.check(batch, out, causal=True, scale=0.1)


def test_latent_prompts_expanded_into_heads(device):
    traffic = Traffic(device, 1, heads=(4, 4), widths=(192, 128))
    server, batch = Server(traffic), traffic.advance(STEPS[0])
    out = attend(server.layer, batch.q, batch.k, batch.v, server.describe(batch), None)
    traffic.check(batch, out, causal=True, scale=0.1)


def random_trees(requests, drafts):
    """[requests, drafts, drafts]: each draft sees itself and its ancestors."""
    seen = torch.eye(drafts, dtype=torch.bool).repeat(requests, 1, 1)
    for tree in seen:
        for draft in range(1, drafts):
            tree[draft] |= tree[torch.randint(draft, ())]
    return seen


def words_of(trees):
    unsigned = [
        [sum(bit << i for i, bit in enumerate(row)) for row in tree] for tree in trees.tolist()
    ]
    return torch.tensor([[w - (w >> 63 << 64) for w in words] for words in unsigned])


@pytest.mark.parametrize("drafts", [1, 5, 64])
def test_a_mask_without_the_context(device, drafts):
    trees = random_trees(3, drafts)
    lengths = torch.tensor([7, 0, 300], device=device)
    words = tree_words(trees.flatten().to(device), lengths, drafts, covers_context=False)
    assert words.tolist() == words_of(trees).flatten().tolist()


def test_an_idle_rank_has_no_mask(device):
    lengths = torch.ones(2, dtype=torch.int32, device=device)
    assert tree_words(lengths[:0].bool(), lengths, 3, covers_context=True).tolist() == [-1] * 6


@pytest.mark.parametrize(("page", "in_place"), [(1, False), (1, True), (16, False)])
@pytest.mark.parametrize("drafts", [1, 6], ids=["decode", "verify"])
def test_one_graph_serves_padded_batches(device, page, in_place, drafts):
    traffic = Traffic(device, page)
    server = Server(traffic)
    first = traffic.advance((150, 1, 17, 60))
    server.serve(first)
    buffers = GraphBuffers(server.requests, 8, 8 * drafts)
    q, k, v, slots = (x[: 6 * drafts].clone() for x in (first.q, first.k, first.v, first.slots))
    slots.zero_()

    def describe(rows, lengths, longest, mask):
        step = server.requests.step(rows, lengths, longest, drafts, in_place=in_place)
        if drafts > 1:
            step.tree_mask = tree_words(mask, lengths - drafts, drafts, covers_context=True)
        return buffers.hold(step)

    def forward():
        return attend(server.layer, q, *server.caches, step, step.table, new=(k, v, slots))

    step = describe(slots[:6], slots[:6] + drafts, drafts, slots == 0)
    replay = replayable(forward, device)
    for active in (1, 1, 1, 1), (0, 1, 0, 1), (1, 0, 1, 1):
        batch = traffic.advance([drafts * flag for flag in active])
        trees = random_trees(len(batch.rows), drafts)
        mask = torch.cat(
            [
                torch.cat([tree.new_ones(drafts, length - drafts), tree], 1).flatten()
                for tree, length in zip(trees, batch.lengths, strict=True)
            ]
        )
        rows, lengths = server.indices(batch, 6)
        describe(rows, lengths.clamp(min=drafts), max(batch.lengths), mask.to(device))
        for buffer, tokens in (q, batch.q), (k, batch.k), (v, batch.v), (slots, batch.slots):
            buffer.copy_(padded(tokens, len(buffer), 0))
        traffic.check(batch, replay(), trees=words_of(trees).to(device), causal=True, scale=0.1)


@pytest.mark.parametrize(("branches", "steps"), [(1, 3), (4, 3), (8, 8)])
def test_each_branch_of_a_draft_sees_its_own_keys(device, branches, steps):
    traffic = Traffic(device, 1)
    server = Server(traffic)
    context = traffic.advance((150, 1, 17, 60))
    drafts = traffic.advance([branches * steps] * 4)
    server.serve(context)
    server.serve(drafts)
    q, k, v = (x.unflatten(0, (4, branches, steps)) for x in (drafts.q, drafts.k, drafts.v))
    before = [x.split(context.queries) for x in (context.k, context.v)]
    describe = partial(server.requests.draft_step, *server.indices(context), 150, branches, steps)
    last = steps - 1
    for index, step in (
        (0, describe(0)),
        (last, describe(last)),
        (last, later_draft_step(describe(0), last)),
        (last, later_draft_step(describe(0, in_place=True), last)),
    ):
        out = attend(server.layer, q[:, :, index], *server.caches, step, step.table)
        expected = [
            expect(
                q[row, branch, index : index + 1],
                torch.cat([before[0][row], k[row, branch, : index + 1]]),
                torch.cat([before[1][row], v[row, branch, : index + 1]]),
                scale=0.1,
            )
            for row in range(4)
            for branch in range(branches)
        ]
        Expected.join(expected).check(out.unflatten(1, (8, 64)))
