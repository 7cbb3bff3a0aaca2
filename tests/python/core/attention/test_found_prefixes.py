"""`find_prefixes`, and the calls that read each prefix that it finds once."""

import random
from dataclasses import replace

import pytest
import torch

import pagewarp
from support.cases import Call, Case
from support.memory import int32, poison_free_memory, randn, same_bits
from support.traffic import replayable

# Two prompts, a document under the first, a sequence on its own, and a graph's padding.
KEYS = 3100, 1500, 2900, 700, 3077, 0, 2210, 1301, 4100, 2049
FAMILIES = ((0, 2, 4, 6, 8, 9), 2048), ((1, 7), 1300), ((0, 4, 8), 3000)
SMALL = Case(
    tuple((1, keys) for keys in KEYS),
    (4, 2),
    (32, 32),
    keys=16,
    causal=True,
    max_seqlen_q=1,
    families=FAMILIES,
)
BASE = replace(SMALL, heads=(16, 4), widths=(128, 128))
DRAFTS = tuple((1 + n % 4, keys + 4) for n, keys in enumerate(KEYS))
CACHES = {
    "16-bit": {},
    "fp8": {"fp8": "cache", "descales": "heads"},
    "fp8-q": {"fp8": "all", "descales": "tensor"},
}
OPTIONS = {
    "drafts": {"lengths": DRAFTS, "max_seqlen_q": 4},
    "tree": {"lengths": DRAFTS, "max_seqlen_q": 4, "tree": True},
    "wrong-hint": {"lengths": ((40, 3200), *DRAFTS[1:]), "max_seqlen_q": 3},
    "dense": {"lengths": DRAFTS, "queries": "dense", "strides": "gaps"},
    "padded": {"spare": 3, "batch_idx": True, "max_seqlen_q": 4},
    "sinks": {"sinks": "float32"},
    "softcap": {"softcap": 5.0, "scale": -0.3},
    "sharp": {"scale": 3.0},
    "margin": {"sm_margin": 125},
    "mha": {"heads": (8, 8)},
    "group-of-7": {"heads": (42, 6)},
    "group-of-16": {"heads": (80, 5), "strides": "head_major"},
}
NOT_SHARED = {
    "window": {"window": (500, 0)},
    "prompt": {"lengths": ((130, 3300), *DRAFTS[1:]), "max_seqlen_q": 0},
    "invariant": {"batch_invariant": True},
    "descales": {"fp8": "cache", "descales": "entries"},
}


def eagerly(tree):
    """Overstates what sharing saves, which in a batch as small as a test's would not pay."""
    saved_keys = 6  # Its place in `PrefixHeader`.
    tree[saved_keys : saved_keys + 1].fill_(2**28)
    return tree


def sharing(case, dtype=torch.bfloat16):
    call = Call(case, "cuda", dtype)
    eagerly(call.arguments["prefixes"])
    return call


def check_shared(case, dtype=torch.bfloat16):
    """Also shows that sequence 4, which leads no tile, does not read its prefix itself."""
    call = sharing(case, dtype)
    assert "with shared prefixes" in call.describe()
    poison_free_memory("cuda")
    out, _ = call.check()
    rows = call.arguments.get("cache_batch_idx", range(len(case.lengths)))
    table = call.arguments["page_table"].clone()
    table[rows[4], 0] = -1
    assert same_bits(call.run(page_table=table), out)


@pytest.fixture(autouse=True)
def _unvalidated(monkeypatch):
    monkeypatch.delenv("PAGEWARP_VALIDATE", raising=False)


@pytest.mark.gpu
@pytest.mark.parametrize("page", [1, 16, 48])
@pytest.mark.parametrize("widths", [(64, 64), (128, 128), (256, 256), (192, 80)], ids=str)
@pytest.mark.parametrize("cache", CACHES)
def test_every_kernel_and_load_path(cache, widths, page):
    check_shared(replace(BASE, heads=(12, 3), widths=widths, keys=page, **CACHES[cache]))


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("cache", ["16-bit", "fp8"])
def test_float16(cache):
    check_shared(replace(BASE, **CACHES[cache]), torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("option", OPTIONS)
def test_options(option):
    check_shared(replace(BASE, **OPTIONS[option]))


@pytest.mark.parametrize("option", NOT_SHARED)
def test_a_call_that_cannot_share_gives_its_usual_bits(device, option):
    call = Call(replace(BASE if device == "cuda" else SMALL, **NOT_SHARED[option]), device)
    assert "with shared prefixes" not in call.describe()
    assert same_bits(call.check()[0], call.run(prefixes=None))


def forest(seed, batch, longest):
    """Each family is a part of an earlier one, or of the batch."""
    draw, families = random.Random(seed), [(tuple(range(batch)), 0)]
    taken = {}
    for _ in range(batch // 4):
        parent = draw.randrange(len(families))
        free = [n for n in families[parent][0] if n not in taken.setdefault(parent, set())]
        if len(free) > 1:
            members = tuple(sorted(draw.sample(free, draw.randint(2, len(free)))))
            taken[parent].update(members)
            families.append((members, families[parent][1] + draw.randint(20, longest)))
    shared = [max(keys for members, keys in families if n in members) for n in range(batch)]
    return tuple((1, keys + draw.randint(1, 300)) for keys in shared), tuple(families[1:])


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "longest"), [(12, 9000), (50, 1500), (150, 500), (400, 200)])
@pytest.mark.parametrize("seed", range(2))
def test_random_forests(seed, batch, longest):
    lengths, families = forest(seed, batch, longest)
    case = replace(BASE, lengths=lengths, families=families, heads=(16, 4), widths=(64, 32))
    call = Call(case, "cuda")
    on_cpu = (call.arguments[name].cpu() for name in ("page_table", "seqused_k"))
    assert torch.equal(call.arguments["prefixes"].cpu(), pagewarp.find_prefixes(*on_cpu, 16))
    eagerly(call.arguments["prefixes"])
    poison_free_memory("cuda")
    call.check()


@pytest.mark.gpu
def test_sharing_begins_where_it_pays():
    """Each member after the first saves 32 MiB."""
    case = replace(BASE, heads=(32, 8), lengths=((1, 8200),) * 3)
    for members, shares in ((0, 1), False), ((0, 1, 2), True):
        call = Call(replace(case, families=((members, 8192),)), "cuda")
        assert same_bits(call.check()[0], call.run(prefixes=None)) != shares


@pytest.mark.gpu
def test_nan_in_a_query_reaches_no_other_member():
    call = sharing(BASE)
    q = call.arguments["q"].clone()
    q[2] = torch.nan
    others = [0, 1, *range(3, len(KEYS))]
    assert same_bits(call.run(q=q)[others], call.run()[others])


def test_a_graph_replays_with_other_tables(device):
    heads, width = (8, 128) if device == "cuda" else (1, 16)
    q = randn(12, 1, 4 * heads, width, device=device)
    k, v = (randn(1600, 16, heads, width, device=device, seed=seed) for seed in (1, 2))
    apart = torch.arange(12 * 130, dtype=torch.int32, device=device).view(12, 130)
    table, lengths = apart.clone(), int32([2080] * 12, device)
    tree = pagewarp.find_prefixes(table, lengths, 16)

    def attend(prefixes):
        return pagewarp.attention(q, k, v, page_table=table, seqused_k=lengths, prefixes=prefixes)

    replay = replayable(
        lambda: attend(eagerly(pagewarp.find_prefixes(table, lengths, 16, out=tree))), device
    )
    for families, pages, live in (1, 120, 12), (12, 0, 12), (3, 90, 9), (2, 129, 12):
        table.copy_(apart)[:, :pages] = apart[torch.arange(12) % families, :pages]
        lengths.copy_(int32([2080 - n if n < live else 0 for n in range(12)], device))
        out = replay()
        assert same_bits(out, attend(tree))
        torch.testing.assert_close(out, attend(None), atol=2e-3, rtol=2e-2)
        assert pages or same_bits(out, attend(None))


@pytest.mark.gpu
def test_a_sequence_that_has_shrunk_follows_no_prefix():
    call = sharing(BASE)
    lengths = call.arguments["seqused_k"].clone()
    lengths[[0, 6]] = int32([2500, 5], "cuda")
    torch.testing.assert_close(
        call.run(seqused_k=lengths, validate=True),
        call.run(seqused_k=lengths, prefixes=None),
        atol=2e-3,
        rtol=2e-2,
    )


@pytest.mark.gpu
@pytest.mark.memcheck
def test_memory_that_was_never_a_tree_is_passed_over():
    call = Call(BASE, "cuda")
    garbage = torch.randint_like(call.arguments["prefixes"], -(2**31), 2**31 - 1)
    assert same_bits(call.run(prefixes=garbage), call.run(prefixes=None))


def test_validation_catches_another_steps_prefixes(device):
    call = Call(SMALL, device)
    table, lengths = call.arguments["page_table"].clone(), call.arguments["seqused_k"]
    table[4, 150] = table[4, 0]
    with pytest.raises(ValueError, match=r"^page_table\[4, 150\] .* find them again"):
        call.run(page_table=table, validate=True)
    for other in (table[:9], lengths[:9], 16), (table, lengths, 32):
        with pytest.raises(ValueError, match=r"^prefixes was not found for 10 sequences in pages"):
            call.run(prefixes=pagewarp.find_prefixes(*other), validate=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"page_size": 0}, "page_size is 0; expected 1 to"),
        ({"queries": -1}, "queries is -1"),
        ({"seqused_k": int32([1] * 1025, "cpu")}, "seqused_k has 1025 sequences.*1024"),
        ({"seqused_k": torch.ones(2)}, "seqused_k has dtype float32"),
        ({"page_table": int32([[0]], "cpu")}, "page_table has 1 rows"),
        ({"cu_seqlens_q": int32([0, 1], "cpu")}, r"cu_seqlens_q has shape \[2\]"),
        ({"cache_batch_idx": int32([0], "cpu")}, r"cache_batch_idx has shape \[1\]"),
        ({"out": int32([0] * 128, "cpu")}, r"out has shape \[128\]"),
    ],
)
def test_refusals(change, message):
    table, lengths = int32([[0], [1]], "cpu"), int32([1, 1], "cpu")
    with pytest.raises(ValueError, match=f"^{message}"):
        pagewarp.find_prefixes(
            **{"page_table": table, "seqused_k": lengths, "page_size": 16} | change
        )


def test_prefixes_need_pages():
    x = randn(2, 1, 1, 16, device="cpu")
    tree = pagewarp.find_prefixes(int32([[0], [1]], "cpu"), int32([1, 1], "cpu"), 16)
    with pytest.raises(ValueError, match=r"^prefixes is given with no page_table"):
        pagewarp.attention(x, x, x, prefixes=tree)
