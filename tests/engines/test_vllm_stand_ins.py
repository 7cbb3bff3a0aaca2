"""The stand-ins lay caches out as vLLM's own writers do, here run by Triton's interpreter."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

import vllm_on_cpu
import vllm_sparse_on_cpu as stand_ins
from vllm_sparse_models import Rows

SLOTS = torch.tensor([13, -1, 2, 7])


@pytest.fixture
def angles(monkeypatch):
    vllm_on_cpu.install(monkeypatch)
    torch.manual_seed(0)
    turns = 6 * torch.rand(256, 32)
    return torch.cat([turns.cos(), turns.sin()], 1)


def new_cache(width):
    """Pages of four rows, with a gap between them."""
    return torch.zeros(4, 8, width, dtype=torch.uint8)[:, :4]


def check_alike(caches):
    """The interpreter truncates to bfloat16, and gets a few roundings to FP8 wrong."""
    own, ours = caches
    is_written = (own != 0) | (ours != 0)
    assert is_written.sum() > 2.5 * own.shape[-1]
    assert (own == ours)[is_written].float().mean() > 0.85
    words = [cache.flatten(1).view(torch.int32) != 0 for cache in caches]
    assert torch.equal(*words)


@pytest.mark.parametrize("interleaved", [False, True])
def test_deepseek_v32s_records_and_index_keys(angles, interleaved):
    from vllm.models.deepseek_v32.common.kernels import fused_norm_rope

    q, kv, rope, key = (torch.randn(4, width) for width in (32, 512, 64, 128))
    inputs = q, torch.rand(32), 1e-6, kv, torch.rand(512), 1e-6, rope, angles
    inputs += key, torch.rand(128), torch.randn(128), 1e-6, angles, torch.zeros(4, 8).int()
    records, keys = ([new_cache(width), new_cache(width)] for width in (656, 132))
    for n, write in enumerate([fused_norm_rope, partial(stand_ins.write_v32, Rows())]):
        write(
            torch.tensor([9, 0, 100, 101]),
            *inputs,
            slot_mapping=SLOTS,
            indexer_slot_mapping=SLOTS,
            indexer_k_cache=keys[n],
            mla_kv_cache=records[n],
            mla_kv_cache_dtype="fp8_ds_mla",
            index_rope_interleave=interleaved,
            kv_c_out=torch.empty_like(kv),
            k_pe_out=torch.empty_like(rope),
        )
    check_alike(records)
    check_alike(keys)


@pytest.mark.parametrize(
    ("width", "record", "block", "row", "scales"), [(512, 584, 64, 576, 8), (128, 132, 128, 128, 4)]
)
def test_deepseek_v4s_records_and_index_keys(angles, width, record, block, row, scales):
    from vllm.models.deepseek_v4.compressor import compress_norm_rope_store_triton

    inputs = {
        "state_cache": torch.randn(4, 4, 4 * width),
        "num_actual": 4,
        "token_to_req_indices": torch.zeros(4, dtype=torch.int32),
        "positions": torch.tensor([3, 6, 7, 11]),
        "slot_mapping": torch.arange(4),
        "block_table": torch.tensor([[2, 0, 3]], dtype=torch.int32),
        "block_size": 4,
        "state_width": 2 * width,
        "cos_sin_cache": angles,
        "k_cache_metadata": SimpleNamespace(slot_mapping=SLOTS),
        "pdl_kwargs": {},
        "head_dim": width,
        "rope_head_dim": 64,
        "compress_ratio": 4,
        "overlap": True,
        "use_fp4_cache": False,
        "rms_norm_weight": torch.rand(width),
        "rms_norm_eps": 1e-6,
        "quant_block": block,
        "token_stride": row,
        "scale_dim": scales,
    }
    caches = new_cache(record), new_cache(record)
    compress_norm_rope_store_triton(kv_cache=caches[0], **inputs)
    stand_ins.compress(Rows(), kv_cache=caches[1], **inputs)
    check_alike(caches)
