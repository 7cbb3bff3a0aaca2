"""PyTorch in place of the CUDA kernels under SGLang's `dsa` back end and its indexer.

The back end, its metadata, the indexer and the pools stay SGLang's own. No stand-in branches on a
tensor's values, so that a graph can repeat it.
"""

import os
from collections import Counter

import torch
from sglang.kernels.ops.quantization import act_quant_triton
from sglang.srt.arg_groups import model_hook
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.attention.dsa import dsa_prefill_cuda_graph as graph_break
from sglang.srt.layers.attention.dsa import utils as dsa_utils
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend, TopkTransformMethod
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.rotary_embedding import get_rope_wrapper
from sglang.srt.mem_cache import index_key_cache, memory_pool
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

from sglang_on_cpu import listen, start
from sglang_sparse_models import dequantise, quantise, round_as_sglang, save, settle

FLAGS = """
    --chunked-prefill-size 192 --max-total-tokens 2048
    --cuda-graph-backend-prefill breakable --cuda-graph-bs-prefill 48 128 --cuda-graph-bs-decode 1 3
"""
FP8 = "--kv-cache-dtype fp8_e4m3 "
E4M3 = torch.float8_e4m3fn
calls = Counter()  # Of SGLang's own "attention" and "indexer".


def serve(name, flags, folder, exact=True, **changes):
    """Returns the oracle, the scheduler, and the rows that pagewarp logs.

    The engine computes in float32 if `exact`, and otherwise in bfloat16 with its own writers.
    """
    model, log = save(name, folder, **changes), listen()
    as_on_hopper()
    _replace_readers()
    if not exact:
        return model, start(folder, f"{FLAGS} {flags} --dtype bfloat16"), log
    _replace_writers()
    model_hook._dsa_kv_cache_dtype_default = lambda _: {}  # It rules out a float32 cache.
    linear = dsa_indexer.ReplicatedLinear  # And one of these is always in bfloat16.
    dsa_indexer.ReplicatedLinear = lambda *sizes, **options: linear(*sizes, **options).float()
    return round_as_sglang(model, FP8 in flags), start(folder, FLAGS + flags), log


def as_on_hopper():
    """Enough for SGLang to pick its kernels, and to go down its indexer's path for a GPU."""
    os.environ["SGLANG_OPT_USE_TOPK_V2"] = "0"
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    standard.get_device = lambda: "cpu"
    dsa_indexer._is_xpu = True  # That platform has the plain path, without fused kernels.
    dsa_indexer.Indexer.forward_native = dsa_indexer.Indexer.forward_cuda
    # In a prefill graph the whole indexer is one operator, which is registered for CUDA alone.
    dsa_utils.is_cuda, graph_break._is_cuda = lambda: True, True
    whole_indexer = graph_break.pcg_dsa_indexer_prefill_split.__wrapped__
    dsa_indexer.bcg_dsa_indexer_prefill_split = graph_break.eager_on_graph(whole_indexer)
    dsa_indexer.get_rope_wrapper = _rotary_for_any_heads
    dsa_backend.seqlens_expand_triton = _lengths_of_rows
    DSATopKBackend.topk_transform = _top


def _replace_writers():
    """They also run in Triton's interpreter, but slowly, unseen by a graph, and in 16 bits only."""
    act_quant_triton.act_quant = lambda x, *_: quantise(x, power_of_two=True)
    index_key_cache.dsa_index_k_cache.SetKAndS.execute = _write_index_keys
    memory_pool.quantize_k_cache_separate = _pack_records
    memory_pool.MLATokenToKVPool._scatter_mla_rows = _write_records


def _replace_readers():
    """The kernels that pagewarp would replace."""
    dsa_indexer.Indexer._get_topk_paged = dsa_indexer.Indexer._get_topk_ragged = _select
    backend = dsa_backend.DeepseekSparseAttnBackend
    backend._call_flash_mla_sparse_fwd = lambda _, q, kv, indices, sm_scale, **__: (
        (_attend(q, kv, indices, sm_scale),) * 3
    )
    backend._call_flash_mla_with_kvcache = lambda _, q, k_cache, indices, softmax_scale, **__: (
        (_attend(q[:, 0], unpack(k_cache), indices, softmax_scale)[:, None],) * 2
    )
    backend._call_get_mla_metadata = lambda _, cache_seqlens, **__: (cache_seqlens.clone(),) * 2
    dsa_backend.flash_attn_with_kvcache = _attend_in_parts
    dsa_backend.concat_mla_absorb_q_general = lambda *parts: torch.cat(parts, -1)
    dsa_backend.dequantize_k_cache_paged_dsa = lambda cache, slots: unpack(cache[slots])
    # Without a prefix, that route would read keys that the oracle has rounded and it has not.
    dsa_backend._cat = lambda parts, dim: unpack(torch.cat(_pack_records(*parts, False), dim))


def _rotary_for_any_heads(*arguments, **options):
    """The indexer's keys have no axis of heads, which only the CUDA kernel can do without."""
    rotary = get_rope_wrapper(*arguments, **options)

    def rotate(positions, *tensors):
        rotated = rotary(positions, *(x.view(len(x), -1, 64) for x in tensors))
        return [new.view(old.shape) for new, old in zip(rotated, tensors, strict=True)]

    return rotate


def _lengths_of_rows(counts, lengths, total, each):
    return (lengths[:, None] + torch.arange(1 - each, 1)).clamp(min=0).flatten().int()


def _index_keys(buffer):
    codes, scales = buffer.split([64 * 128, 64 * 4], 1)
    return codes.unflatten(1, (64, 128)), scales.view(torch.float32)


def _write_index_keys(pool, buf, loc, index_k, index_k_scale):
    codes, scales = _index_keys(buf)
    codes[loc // 64, loc % 64] = index_k.view(torch.uint8)
    scales[loc // 64, loc % 64] = index_k_scale[:, 0]


def _pack_records(latent, rotary, scale_ue8m0):
    parts = [part.view(torch.uint8) for part in quantise(latent, scale_ue8m0)]
    return torch.cat(parts, -1), settle(rotary).bfloat16().view(torch.uint8)


def _write_records(pool, buffer, slots, latent, rotary):
    buffer[slots] = torch.cat([latent, rotary], -1)


def unpack(records):
    codes, scales, rotary = records.view(torch.uint8).split([512, 16, 128], -1)
    latent = dequantise(codes.view(E4M3), scales.view(torch.float32))
    return torch.cat([latent, rotary.view(torch.bfloat16)], -1)


def _request_of_rows(step):
    rows = torch.arange(len(step.dsa_seqlens_expanded))
    return torch.searchsorted(step.cu_seqlens_q[1:], rows, right=True)


def _select(indexer, batch, layer_id, q, weights, metadata, topk_result=None, x=None):
    calls["indexer"] += 1
    codes, scales = _index_keys(get_token_to_kv_pool().get_index_k_with_scale_buffer(layer_id))
    pages = metadata.get_page_table_64()[_request_of_rows(metadata.attn_metadata)]
    keys = dequantise(codes[pages].view(E4M3), scales[pages][..., None]).flatten(1, 2)
    scores = ((q.double() @ keys.mT).relu() * weights[: len(q)]).sum(1)
    lists = metadata.topk_transform(scores, indexer.index_topk)
    return lists if topk_result is None else topk_result[: len(q)].copy_(lists)


def _top(_, logits, lengths, topk, topk_transform_method, attn_metadata, force_unfused_topk, **__):
    is_seen = torch.arange(logits.shape[1]) < lengths[:, None]
    positions = logits.where(is_seen, -torch.inf).argsort(descending=True, stable=True)[:, :topk]
    if force_unfused_topk:
        lists = positions
    elif topk_transform_method == TopkTransformMethod.RAGGED:
        lists = positions + attn_metadata.topk_indices_offset[:, None]
    else:
        pages = attn_metadata.real_page_table[_request_of_rows(attn_metadata)]
        lists = pages.gather(1, positions // 64) * 64 + positions % 64
    return lists.where(positions < lengths[:, None], -1).int()


def _attend(q, cache, slots, scale):
    calls["attention"] += 1
    keys = cache.flatten(0, -2)[slots[:, 0]].to(q.dtype)
    weights = (q @ keys.mT * scale).where(slots >= 0, -torch.inf).softmax(-1).nan_to_num()
    return weights @ keys[..., :512]


def _attend_in_parts(q, qv, k_cache, v_cache, page_table, cache_seqlens, softmax_scale, **_):
    """FlashAttention goes by the counts, and would take a -1 for a page."""
    is_counted = torch.arange(page_table.shape[1]) < cache_seqlens[:, None]
    slots = page_table.clamp(min=0).where(is_counted, -1)[:, None]
    cache = torch.cat([v_cache, k_cache], -1)
    return _attend(torch.cat([qv, q], -1), cache, slots, softmax_scale)
