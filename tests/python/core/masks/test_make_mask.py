"""`make_mask` keeps every element of a mask, in as little data as the format allows."""

import weakref
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pagewarp
from pagewarp._core import mask_bitmaps, mask_encoding
from support.mask_format import HIDES, SHOWS, assert_holds, decoded
from support.memory import random_qkv

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
TOKENS = 700


def chance(*shape: int, device: str = "cpu") -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device)


def usual_masks(device: str, tokens: int = TOKENS, span: int = 90) -> dict[str, MaskMod]:
    part = (chance(tokens, device=device) < 1 / span).cumsum(0)
    kept, prompt = chance(tokens, device=device) > 0.1, tokens // 4
    return {
        "documents": lambda b, h, q, k: (part[q] == part[k]) & (q >= k),
        "images": lambda b, h, q, k: (q >= k) | (part[q] == part[k]) & (part[q] % 2 == 1),
        "streaming": lambda b, h, q, k: (q >= k) & ((k < 4) | (q - k < span)),
        "answers": lambda b, h, q, k: (
            (q >= k) & ((k < prompt) | ((q - prompt) // span == (k - prompt) // span))
        ),
        "video": lambda b, h, q, k: (
            ((q // 64 - k // 64).abs() <= 2) & ((q // 8 % 8 - k // 8 % 8).abs() <= 2)
        ),
        "holes": lambda b, h, q, k: (q >= k) & kept[k],
    }


COLUMNS = {"documents": 1, "images": 1, "streaming": 2, "answers": 2, "video": 5, "holes": 1}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_usual_mask(device: str, name: str) -> None:
    function = usual_masks(device)[name]
    mask = pagewarp.make_mask(function, None, None, TOKENS, TOKENS, device=device)
    dense = create_mask(function, None, None, TOKENS, TOKENS, device)
    assert_holds(mask, dense)
    assert mask.intervals.shape == (1, 1, TOKENS, 2 * COLUMNS[name])
    assert (mask.blocks is not None) == (name == "holes")

    q, k, v = random_qkv((2, TOKENS, 2, 64), (2, TOKENS, 2, 64), device)
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) / 8
    weights = scores.masked_fill(~dense, -torch.inf).softmax(-1).nan_to_num()
    expected = torch.einsum("bhqk,bkhd->bqhd", weights, v.float())
    assert (pagewarp.attention(q, k, v, mask=mask) - expected).norm() < 0.005 * expected.norm()


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99, 1])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 5, 32), (3, 1, 128, 128), (2, 2, 259, 417)])
def test_a_random_tensor(device: str, shape: tuple[int, ...], share: float) -> None:
    dense = chance(*shape, device=device) < share
    assert_holds(pagewarp.make_mask(dense), dense)


@pytest.mark.parametrize("elements", [1, 2**17, 2**19])
def test_slabs_of_any_size_give_the_same(
    device: str, elements: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    dense = (chance(3, 3, 300, 200, device=device) < 0.004).triu(-150)
    dense[1:, :, 140, ::2] = True
    whole = pagewarp.make_mask(dense)
    monkeypatch.setattr(mask_encoding, "_SLAB_ELEMENTS", elements)
    monkeypatch.setattr(mask_encoding, "_CPU_READ_ELEMENTS", 5000)
    monkeypatch.setattr(mask_encoding, "_GPU_READ_ELEMENTS", 5000)
    mask = pagewarp.make_mask(lambda *index: dense[index], *dense.shape, device=device)
    assert_holds(mask, dense)
    assert torch.equal(mask.intervals, whole.intervals)
    assert mask.bitmaps.shape == whole.bitmaps.shape


@pytest.mark.parametrize("runs", range(1, 10))
def test_eight_runs_need_no_bitmap(device: str, runs: int) -> None:
    dense = torch.zeros(1, 1, 300, 256, dtype=torch.bool, device=device)
    for run in range(runs):
        dense[0, 0, 200, 250 - 30 * run : 256 - 30 * run] = True
    mask = pagewarp.make_mask(dense)
    assert_holds(mask, dense)
    assert mask.intervals.shape[3] == (2 * runs if runs <= 8 else 2)
    assert (mask.blocks is None) == (runs <= 8)


def test_only_blocks_with_holes_have_bitmaps(device: str) -> None:
    dense = torch.ones(1, 1, 200, 1000, dtype=torch.bool, device=device)
    dense[..., :50] = dense[..., 256:384] = dense[..., 990:] = False
    dense[..., 513:768:2] = False
    mask = pagewarp.make_mask(dense)
    assert_holds(mask, dense)
    assert mask.intervals[0, 0].tolist() == [[50, 990]] * 200
    assert mask.blocks[0, 0].tolist() == [
        [SHOWS, SHOWS, HIDES, SHOWS, bitmap, bitmap, SHOWS, SHOWS] for bitmap in (0, 1)
    ]


def test_a_few_rows_of_few_runs_add_no_columns(device: str) -> None:
    def sparse_holes(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (q >= k) & (k % 20 != 7)

    mask = pagewarp.make_mask(sparse_holes, None, None, TOKENS, TOKENS, device=device)
    assert_holds(mask, create_mask(sparse_holes, None, None, TOKENS, TOKENS, device))
    assert mask.intervals.shape[3] == 2
    assert len(mask.bitmaps.unique(dim=0)) == len(mask.bitmaps)


def test_bitmaps_with_one_hash_stay_apart(device: str) -> None:
    store = mask_bitmaps.Bitmaps(torch.device(device))
    store._factors.zero_()
    bitmaps = (chance(3, 128, 4, device=device) * 2**20).int()[[0, 1, 0, 2, 1]]
    indices = torch.cat([store.add(bitmaps[:3]), store.add(bitmaps[3:])])
    assert torch.equal(store.tensor()[indices], bitmaps)


@pytest.mark.parametrize("share", [0.01, 0.5])
@pytest.mark.parametrize("own", [(1, 1), (3, 1), (1, 4), (3, 4)])
def test_an_axis_along_which_all_is_equal_has_size_one(
    device: str, own: tuple[int, int], share: float
) -> None:
    dense = (chance(*own, 130, 70, device=device) < share).expand(3, 4, -1, -1).contiguous()
    mask = pagewarp.make_mask(dense)
    assert_holds(mask, dense)
    assert mask.intervals.shape[:2] == own
    assert mask.blocks is None or mask.blocks.shape[:2] == own
    assert len(mask.seen) in (1, own[0])


@pytest.mark.parametrize("share", [0.01, 0.5])
def test_shared_axes_are_read_once(device: str, share: float) -> None:
    """Reading every element would take days."""
    real, many = chance(2, 1, 1, 300, device=device) > share, 2**30
    for mask in (
        pagewarp.make_mask(real, None, many, many),
        pagewarp.make_mask(real.expand(-1, 64, many, -1)),
        pagewarp.make_mask(lambda b, h, q, k: real[b, 0, 0, k], 2, many, many, 300, device=device),
    ):
        assert mask.intervals.shape[:3] == (2, 1, many)
        blocks = None if mask.blocks is None else mask.blocks[:, :, -2:]
        last = pagewarp.Mask(mask.intervals[:, :, -256:], 300, blocks, mask.bitmaps, mask.seen)
        assert_holds(last, real.expand(-1, -1, 256, -1))


@pytest.mark.parametrize("shape", [(5, 1), (5, 40), (3, 5, 40)])
def test_a_tensor_broadcasts(device: str, shape: tuple[int, ...]) -> None:
    dense = chance(*shape) < 0.5
    mask = pagewarp.make_mask(dense, 2, 3, 5, 40, device=device)
    assert mask.intervals.device.type == device
    assert_holds(mask, dense.expand(2, 3, 5, 40))


@pytest.mark.parametrize("shape", [(0, 1, 4, 4), (1, 1, 0, 4), (2, 1, 4, 0)])
def test_an_empty_mask(device: str, shape: tuple[int, ...]) -> None:
    dense = torch.ones(shape, dtype=torch.bool, device=device)
    assert_holds(pagewarp.make_mask(dense), dense)
    assert_holds(pagewarp.make_mask(lambda b, h, q, k: q >= k, *shape, device=device), dense)


def test_a_mask_mod_that_does_not_broadcast(device: str) -> None:
    places = chance(2, 150, 3, device=device)

    def near(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (places[b][q] - places[b][k]).square().sum() < 0.1 * (h + 1)

    mask = pagewarp.make_mask(near, 2, 3, 140, 150, device=device)
    assert_holds(mask, create_mask(near, 2, 3, 140, 150, device))


@pytest.mark.parametrize("block_size", [128, 16, (64, 200)])
def test_a_block_mask(device: str, block_size: Any) -> None:
    def window(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (q + 100 * b >= k) & (q - k < 100 + 150 * h)

    block_mask = create_block_mask(window, 2, 2, 400, 450, device, BLOCK_SIZE=block_size)
    assert_holds(pagewarp.make_mask(block_mask), create_mask(window, 2, 2, 400, 450, device))


def test_a_block_mask_applies_its_function_only_in_partial_blocks(device: str) -> None:
    def ints(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    partial = ints([[[1, 0]]]), ints([[[[2, 1, 0], [0, 1, 2]]]])
    full = ints([[[1, 2]]]), ints([[[[0, 1, 2], [2, 1, 0]]]])
    block_mask = BlockMask.from_kv_blocks(*partial, *full, 2, lambda b, h, q, k: k % 2 == h)
    first = [[[1, 1, 0, 0, 1 - h, h]] * 2 + [[0, 0, 1, 1, 1, 1]] * 2 for h in (0, 1)]
    assert_holds(pagewarp.make_mask(block_mask, heads=2), torch.tensor([first]).bool())
    lists_alone = pagewarp.make_mask(BlockMask.from_kv_blocks(*partial, BLOCK_SIZE=2))
    assert decoded(lists_alone)[0, 0].tolist() == [[0, 0, 0, 0, 1, 1]] * 2 + [[0] * 6] * 2


class PeakMemory(TorchDispatchMode):
    """The most bytes that the results of operators held at once."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        self.alive.update(x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


@pytest.mark.parametrize("name", ["documents", "holes"])
def test_memory_does_not_grow_with_the_queries(name: str) -> None:
    function, peaks = usual_masks("cpu", 2**17, 4000)[name], []
    for queries in 256, 512:
        with PeakMemory() as memory:
            pagewarp.make_mask(function, None, None, queries, 2**17, device="cpu")
        peaks.append(memory.peak)
    assert 0 < peaks[1] < min(1.05 * peaks[0], 2**27)


@pytest.mark.gpu
@pytest.mark.parametrize("name", COLUMNS)
def test_128k_tokens_take_under_a_gibibyte(name: str) -> None:
    tokens = 2**17
    function = usual_masks("cuda", tokens, 4000)[name]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mask = pagewarp.make_mask(function, None, None, tokens, tokens, device="cuda")
    assert torch.cuda.max_memory_allocated() - before < 2**30
    blocks = None if mask.blocks is None else mask.blocks[:, :, -1:]
    last = pagewarp.Mask(mask.intervals[:, :, -128:], tokens, blocks, mask.bitmaps)
    keys = torch.arange(tokens, device="cuda")
    assert torch.equal(decoded(last)[0, 0], function(0, 0, keys[-128:, None], keys).cpu())


def test_the_global_generator_is_left_alone() -> None:
    before = torch.get_rng_state()
    assert pagewarp.make_mask(chance(8, 100) < 0.5).bitmaps is not None
    assert torch.equal(torch.get_rng_state(), before)


def causal(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return q >= k


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(4, 4),), "mask is torch.float32; expected torch.bool"),
        ((torch.ones(4).bool(),), r"mask has shape \[4\]"),
        ((torch.ones(2, 1, 4, 4).bool(), 3), "batch is 3; expected 2"),
        ((torch.ones(4, 4).bool(), None, None, 4, 5), "keys is 5; expected 4"),
        (("causal",), "mask is str"),
        ((causal, None, None, 4), "keys is None"),
        ((causal, None, -1, 4, 4), "heads is -1"),
        ((causal, None, None, 4.0, 4), "queries is 4.0"),
        ((lambda score, b, h, q, k: score, 1, 1, 4, 4), r"mask takes \(score, b, h, q, k\)"),
        ((lambda b, h, q, k: q - k, 1, 1, 4, 4), "mask returns torch.int64"),
        ((lambda b, h, q, k: True, 1, 1, 4, 4), "mask returns bool"),
        ((create_block_mask(causal, 1, 1, 4, 4, "cpu"), 1, 1, 5), "queries is 5; expected 4"),
    ],
)
def test_refusals(arguments: tuple[Any, ...], message: str) -> None:
    with pytest.raises(ValueError, match=message):
        pagewarp.make_mask(*arguments, device="cpu")


@pytest.mark.gpu
def test_a_capture_is_refused() -> None:
    dense = torch.ones(4, 4, dtype=torch.bool, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="CUDA graph"):
        pagewarp.make_mask(~dense)
