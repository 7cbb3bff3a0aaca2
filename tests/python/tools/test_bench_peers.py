"""The calls of `pagewarp bench` to its peers, against stand-ins that run on the CPU.

Each has the peer's names for the parameters that the command uses, in the peer's order, and takes
the peer's layouts. So a call passes the check only if it hands over the right tensors.
"""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

import pagewarp
from pagewarp._tools.bench import lines
from pagewarp._tools.bench.measure import measure
from pagewarp._tools.bench.peers import Peers

PAGED = {"seqs": [[2, 9, 70], [1, 20, 20]], "heads": [4, 2], "dim": 64, "page": 16, "window": 30}
DENSE = {"seqs": [[2, 20, 20]], "heads": 2, "dim": 64}
LATENT = {"seqs": [[2, 2, 70]], "heads": [4, 1], "dim": [576, 512], "page": 64}
PRODUCT = {"groups": 3, "rows": 40, "n": 16, "k": 32}
SPARSE = {"kind": "sparse", "seqs": [[2, 2, 100]], "top": 32, "heads": 4}
V4 = SPARSE | {"dim": 512, "window": 16, "ratio": 4}
INDEXER = SPARSE | {"kind": "indexer"}


class VllmFa3:
    @staticmethod
    def get_scheduler_metadata(
        batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, cache_seqlens,
        qkv_dtype=torch.bfloat16, headdim_v=None, cu_seqlens_q=None, *, page_size=None,
        causal=False, window_size=(-1, -1),
    ):  # fmt: skip
        assert len(cache_seqlens) == batch_size
        return (
            max_seqlen_q,
            max_seqlen_k,
            num_heads_q,
            page_size,
            num_heads_kv,
            headdim,
            headdim_v,
        )

    @staticmethod
    def flash_attn_varlen_func(
        q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None,
        q_v=None, *, softmax_scale=None, causal=False, window_size=None, block_table=None,
        scheduler_metadata=None, fa_version=2,
    ):  # fmt: skip
        assert fa_version == 3
        plan = max_seqlen_q, max_seqlen_k, q.shape[1], *k.shape[1:], v.shape[-1]
        assert scheduler_metadata in (None, plan)
        return pagewarp.attention(
            q, k, v, qv=q_v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
            seqused_k=seqused_k, page_table=block_table, scale=softmax_scale, causal=causal,
            window=window_size or (-1, -1),
        )  # fmt: skip


class Fa4:
    @staticmethod
    def flash_attn_func(
        q, k, v, *, causal=False, window_size=(None, None), max_seqlen_k=0, **extents
    ):
        assert -1 not in window_size
        window = tuple(-1 if side is None else side for side in window_size)
        return pagewarp.attention(q, k, v, causal=causal, window=window, **extents), None

    flash_attn_varlen_func = flash_attn_func  # Its other extents have pagewarp's names.


class FlashMla:
    @staticmethod
    def get_mla_metadata():
        return "plan", None

    @staticmethod
    def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None):
        options = {"scale": sm_scale, "sinks": attn_sink, "counts": topk_length}
        return pagewarp.sparse_attention(q, kv, indices.squeeze(1), **options), None, None

    @staticmethod
    def flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, *,
        softmax_scale=None, causal=False, is_fp8_kvcache=False, indices=None, attn_sink=None,
        extra_k_cache=None, extra_indices_in_kvcache=None, topk_length=None, extra_topk_length=None,
    ):  # fmt: skip
        assert tile_scheduler_metadata == "plan"
        if indices is None:
            pages = {"page_table": block_table, "seqused_k": cache_seqlens, "causal": causal}
            return pagewarp.attention(q, k_cache, k_cache[..., :head_dim_v], **pages), None
        assert (is_fp8_kvcache, q.shape[2] % 64, q.shape[:2]) == (True, 0, indices.shape[:2])
        options = {"scale": softmax_scale, "sinks": attn_sink, "counts": topk_length}
        options["cache_format"] = {656: "ds-v3.2", 584: "ds-v4"}[k_cache.shape[3]]
        if extra_k_cache is not None:
            assert k_cache.stride(0) % 576 == extra_k_cache.stride(0) % 576 == 0
            options |= {"extra_cache": extra_k_cache.squeeze(2), "extra_counts": extra_topk_length}
            options["extra_slots"] = extra_indices_in_kvcache.flatten(0, 1)
        rows, cache, slots = q.flatten(0, 1), k_cache.squeeze(2), indices.flatten(0, 1)
        return pagewarp.sparse_attention(rows, cache, slots, **options).unflatten(
            0, q.shape[:2]
        ), None


class Quack:
    @staticmethod
    def gemm(a, b, *, cu_seqlens_m=None, cu_seqlens_k=None, tuned=True):
        offsets = cu_seqlens_m if b.dim() == 3 else cu_seqlens_k
        return pagewarp.grouped_mm(a, b, offs=offsets[1:])


class DeepGemm:
    @staticmethod
    def m_grouped_bf16_gemm_nt_contiguous(a, b, d, m_indices):
        for rows, out, group in zip(a.split(128), d.split(128), m_indices[::128], strict=True):
            out.copy_(rows @ b[group].T)


def gather(kv_cache, dst_k, dst_scale, block_table, cu_seq_lens):
    areas = kv_cache.flatten(1).tensor_split([64 * 128], dim=1)
    for pages, start, end in zip(block_table, cu_seq_lens[:-1], cu_seq_lens[1:], strict=True):
        for area, out in zip(areas, (dst_k.view(torch.uint8), dst_scale), strict=True):
            out[start:end] = area[pages].view(-1, out.shape[1])[: end - start]


def top_k(logits, lengths, out, workspace, k, max_seq_len):
    for scores, length, row in zip(logits, lengths.flatten().tolist(), out, strict=True):
        row[: min(k, length)] = scores[:length].topk(min(k, length)).indices


class VllmIndexer:
    @staticmethod
    def get_num_sms():
        return 132

    @staticmethod
    def get_paged_mqa_logits_metadata(context_lens, block_size, num_sms):
        return context_lens.shape, block_size

    @staticmethod
    def fp8_fp4_mqa_logits(q, kv, weights, cu_seqlen_ks, cu_seqlen_ke, max_seqlen_k):
        products = (q[0].float() @ kv[0].float().T).relu()
        scores = torch.einsum("rhk,rh->rk", products, weights) * kv[1]
        logits = torch.full((len(scores), max_seqlen_k), torch.inf)
        for row, (start, end) in enumerate(zip(cu_seqlen_ks, cu_seqlen_ke, strict=True)):
            logits[row, : end - start] = scores[row, start:end]
        return logits

    @classmethod
    def fp8_fp4_paged_mqa_logits(
        cls, q, kv_cache, weights, context_lens, block_tables, schedule_metadata, max_model_len
    ):
        assert schedule_metadata == (q[0].shape[:2], kv_cache.shape[1])
        bounds = torch.arange(len(block_tables) + 1) * max_model_len
        codes, scales = q[0].new_empty(bounds[-1], 128), torch.empty(bounds[-1], 1)
        gather(kv_cache.squeeze(2), codes, scales.view(torch.uint8), block_tables, bounds)
        starts = bounds[:-1].repeat_interleave(context_lens.shape[1])
        inputs = (q[0].flatten(0, 1), None), (codes, scales[:, 0]), weights
        return cls.fp8_fp4_mqa_logits(
            *inputs, starts, starts + context_lens.flatten(), max_model_len
        )


@pytest.fixture(autouse=True)
def _vllm_operators(monkeypatch):
    def per_row(logits, starts_or_next_n, ends, out, rows, stride0, stride1, k):
        assert (rows, stride0, stride1) == (len(logits), *logits.stride())
        top_k(logits, ends, out, None, k, None)

    kernels = dict.fromkeys(["top_k_per_row_decode", "top_k_per_row_prefill"], per_row)
    kernels |= dict.fromkeys(["persistent_topk", "cooperative_topk"], top_k)
    monkeypatch.setitem(sys.modules, "vllm._C_stable_libtorch", SimpleNamespace())
    monkeypatch.setitem(vars(torch.ops), "_C", SimpleNamespace(**kernels))
    caches = SimpleNamespace(cp_gather_indexer_k_quant_cache=gather)
    monkeypatch.setitem(vars(torch.ops), "_C_cache_ops", caches)


PEERS = {
    "vllm-fa3": VllmFa3,
    "fa4": Fa4,
    "flashmla": FlashMla,
    "quack": Quack,
    "deepgemm": DeepGemm,
    "vllm-indexer": VllmIndexer,
}
TOP_KS = "vllm-indexer/per-row vllm-indexer/persistent vllm-indexer/cooperative"


@pytest.mark.parametrize(
    ("fields", "variants"),
    [
        (DENSE, "vllm-fa3 fa4"),
        (DENSE | {"seqs": [[1, 20, 20], [1, 3, 3]], "suite": "backward"}, "fa4"),
        (PAGED, "vllm-fa3 vllm-fa3/plan fa4"),
        (LATENT, "vllm-fa3 vllm-fa3/plan flashmla"),
        (PRODUCT, "quack deepgemm"),
        (PRODUCT | {"ragged": "k"}, "quack"),
        (SPARSE | {"top": 128}, "flashmla/heads4 flashmla/heads64 vllm-fa3 vllm-fa3/plan"),
        (SPARSE | {"format": "ds-v3.2"}, "flashmla/batch1 flashmla/batch2 flashmla/batch4"),
        (V4, "flashmla/heads4 flashmla/heads64"),
        (V4 | {"format": "ds-v4"}, "flashmla"),
        (INDEXER, TOP_KS),
        (INDEXER | {"seqs": [[1, 5, 100], [1, 3, 20]]}, TOP_KS),
    ],
)
def test_a_peer_gets_what_it_needs_to_be_right(fields, variants):
    load = lines.parse(json.dumps(fields), "test")
    case = measure(load, "cpu", Peers(PEERS, skipped=["torch"]), timed=False)
    assert case.problems == []
    assert [name for name in case.notes if not name.startswith("ours")] == variants.split()
