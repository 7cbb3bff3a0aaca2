"""Lets vLLM's CUDA models of DeepSeek-V3.2, GLM-5 and DeepSeek-V4 run on CPU tensors.

PyTorch stands in for their fused kernels around attention: norms, rotary embeddings, cache writers,
V4's compressor and its mixing of streams. Those written in Triton would run in its interpreter,
but slowly, and it does not round as a GPU does. The layers and the metadata builders are vLLM's.
"""

from functools import partial
from importlib import import_module

import torch
from torch.nn import functional
from vllm import ModelRegistry
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.platforms.cpu import CpuPlatform

import vllm_on_cpu
import vllm_v4_streams
from pagewarp._core.quantise_queries import quantise_queries
from vllm_sparse_models import quantise

LISTS = "vllm.v1.attention.backends.mla.index_group"
SPARSE = "vllm.model_executor.layers.attention.sparse_mla_attention"
FEW_ROWS = 8  # The interpreter turns positions into slots at 20 ms a row, so it gets short steps.


def install(patch, rows):
    """`rows` settles every row that is about to be rounded."""
    vllm_on_cpu.install(patch)
    vllm_on_cpu.skip_expert_kernels(patch)
    import_module("vllm.v1.worker.cpu.shm")  # The CPU worker's streams and events.
    patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    patch.setattr(CpuPlatform, "num_compute_units", lambda *_: 132)
    patch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    v32, v4 = (import_module(f"vllm.models.deepseek_{v}.nvidia.model") for v in ("v32", "v4"))
    ModelRegistry.register_model("DeepseekV32ForCausalLM", v32.DeepseekV32ForCausalLM)
    ModelRegistry.register_model("GlmMoeDsaForCausalLM", v32.DeepseekV32ForCausalLM)
    draft = import_module("vllm.models.deepseek_v32.nvidia.mtp").DeepseekV32MTP
    ModelRegistry.register_model("DeepseekV32MTPModel", draft)
    ModelRegistry.register_model("DeepseekV4ForCausalLM", v4.DeepseekV4ForCausalLM)

    for name, stand_in in {
        "v32.attention.fused_norm_rope": partial(write_v32, rows),
        "v32.attention.fused_q": partial(prepare_v32_queries, rows),
        "v32.nvidia.model.has_full_vocab_on_rank": lambda _: False,  # Not a fused embedding.
        "v32.nvidia.mtp.has_full_vocab_on_rank": lambda _: False,
        "v32.nvidia.mtp.fused_eh_norm": join_for_draft,
        "v4.attention.fused_q_kv_rmsnorm": lambda q, kv, q_weight, kv_weight, eps: (
            norm(q, q_weight, eps),
            norm(kv, kv_weight, eps),
        ),
        "v4.attention.fused_indexer_q_rope_quant": partial(prepare_v4_index_queries, rows),
        "v4.compressor._SAVE_PARTIAL_STATES_KERNEL": save_states,
        "v4.compressor.compress_norm_rope_store_triton": partial(compress, rows),
        "v4.nvidia.ops.o_proj.deep_gemm_fp8_o_proj": project_groups,
    }.items():
        patch.setattr(f"vllm.models.deepseek_{name}", stand_in)
    vllm_v4_streams.install(patch)
    writer = "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert"
    patch.setattr(torch.ops._C, writer, partial(write_window, rows), raising=False)
    patch.setattr("vllm.model_executor.layers.fused_moe.router.cpu_router.biased_topk_cpu", route)
    patch.setattr("vllm.v1.attention.backends.mla.sparse_swa.get_mla_metadata", lambda: [object()])
    patch.setattr(f"{LISTS}.current_stream", torch.cuda.current_stream)
    patch.setattr("vllm.v1.worker.utils.KVBlockZeroer.zero_block_ids", lambda *_: None)
    for module in map(import_module, (LISTS, SPARSE)):
        convert = module.triton_convert_req_index_to_global_index
        patch.setattr(module, convert.__name__, partial(to_slots, convert))
    indexer = import_module("pagewarp.integrations.vllm.indexer")
    patch.setattr(indexer, "quantise_queries", partial(settle_queries, rows))
    layer = import_module("pagewarp.integrations.vllm.deepseek_v4")
    convert = layer.compute_global_topk_indices_and_lens
    patch.setattr(layer, convert.__name__, partial(to_v4_slots, convert))


def imitate_graphs(patch, runner):
    """Pads every step as for a CUDA graph, and returns the list of each step's kind of graph.

    Decoding sees only the metadata of a dummy batch built now, as a replayed full graph does.
    """
    from vllm.v1.worker.gpu import cudagraph_utils as graphs

    manager, inputs, requests = runner.cudagraph_manager, runner.input_buffers, runner.max_num_reqs
    each, modes = runner.decode_query_len, []
    tokens = requests * each
    with torch.inference_mode():
        steps, slots = graphs.prepare_inputs_to_capture(
            *(requests, tokens, runner.model_state, inputs, runner.block_tables),
            *(runner.attn_groups, runner.kv_cache_config),
            full_cudagraph=True,
            max_query_len=each,
        )

    def dispatch(num_reqs, num_tokens, uniform_token_count, *_, **__):
        if uniform_token_count == each:
            graph = graphs.BatchExecutionDescriptor(CUDAGraphMode.FULL, tokens, requests, each)
        else:
            padded = min(num_tokens + 5, runner.max_num_tokens)
            graph = graphs.BatchExecutionDescriptor(CUDAGraphMode.PIECEWISE, padded, None)
        modes.append(graph.cg_mode.name)
        return graph

    def replay(_):
        options = {"cudagraph_runtime_mode": CUDAGraphMode.FULL, "slot_mapping": slots}
        with patch.context() as capture, set_forward_context(steps, runner.vllm_config, **options):
            capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            return runner.model(inputs.input_ids[:tokens], inputs.positions[:tokens])

    patch.setattr(manager, "dispatch", dispatch)
    patch.setattr(manager, "run_fullgraph", replay)
    patch.setattr(manager, "run_pw_graph", lambda model, arguments: model(**arguments))
    return modes


def look_up(positions, pages, size, stride):
    pages = pages.gather(1, positions.clamp(min=0).long() // size)
    slots = torch.where(positions < 0, -1, pages * stride + positions % size)
    return slots, (positions >= 0).sum(1, dtype=torch.int32)


def to_slots(interpreted, requests, table, positions, **named):
    if len(requests) <= FEW_ROWS:
        return interpreted(requests, table, positions, **named)
    return look_up(positions, table[requests], named["BLOCK_SIZE"], named["BLOCK_STRIDE_ROWS"])


def to_v4_slots(interpreted, positions, requests, table, size, is_token):
    if len(requests) <= FEW_ROWS:
        return interpreted(positions, requests, table, size, is_token)
    return look_up(positions, table[requests], size, size)


def norm(x, weight, eps):
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def rotate(x, angles, start, interleaved=True, sign=1):
    """Turns 64 columns from `start`. `angles` is [tokens, 32 cosines and 32 sines]."""
    cos, sin = angles.float().view(len(x), *[1] * (x.dim() - 2), 64).chunk(2, -1)
    turned = x.to(torch.float32, copy=True)
    part = turned[..., start : start + 64]
    a, b = (part[..., 0::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    a[:], b[:] = a * cos - b * sin * sign, b * cos + a * sin * sign
    return turned.to(x.dtype)


def store(cache, slots, *planes):
    """A page holds all its rows of the first plane, then all of the next."""
    size, start, kept = cache.shape[1], 0, slots >= 0
    pages, slots = cache.view(torch.uint8).view(len(cache), -1), slots[kept]
    for parts in planes:
        data = torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)
        end = start + size * data.shape[1]
        rows = pages[:, start:end].unflatten(1, (size, -1))
        rows[slots // size, slots % size], start = data[: len(kept)][kept], end


def store_index_keys(cache, slots, keys):
    codes, scales = quantise(keys, 128)
    store(cache, slots, [codes], [scales])


def store_v32_records(cache, slots, keys):
    codes, scales = quantise(keys[:, :512], 128, least=1e-4)
    store(cache, slots, [codes, scales, keys[:, 512:].bfloat16()])


def store_v4_records(cache, slots, keys):
    codes, scales = quantise(keys[:, :448], 64)
    exponents = functional.pad(scales.log2() + 127, (0, 1)).to(torch.uint8)
    store(cache, slots, [codes, keys[:, 448:].bfloat16()], [exponents])


def index_queries(rows, q, weights, factor):
    codes, scales = quantise(rows.settle(q), 128)
    return codes, weights.float() * scales[..., 0] * factor


def write_v32(rows, positions, *tensors, **named):
    q, q_weight, q_eps, kv, kv_weight, kv_eps, rope, angles, key, *index, lists = tensors
    named["kv_c_out"][:] = norm(kv, kv_weight, kv_eps)
    named["k_pe_out"][:] = rotate(rope, angles[positions], 0)
    if (cache := named["mla_kv_cache"]) is not None:
        keys = torch.cat([named["kv_c_out"], named["k_pe_out"]], -1)
        if cache.dtype == torch.uint8:
            store_v32_records(cache, named["slot_mapping"], rows.settle(keys))
        else:
            store(cache, named["slot_mapping"], [keys])
    if (cache := named["indexer_k_cache"]) is not None:
        weight, bias, eps, angles = index
        key = functional.layer_norm(key.float(), [128], weight, bias, eps)
        key = rotate(key, angles[positions], 0, named["index_rope_interleave"])
        store_index_keys(cache, named["indexer_slot_mapping"], rows.settle(key))
        lists[: len(positions)] = -1
    return norm(q, q_weight, q_eps)


def prepare_v32_queries(rows, positions, rope, angles, q, index_angles, *others, **named):
    assert not named["quantize_mqa"]
    *_, weights, scale, head_scale = others
    if named["has_indexer"]:
        q = rotate(q, index_angles[positions], 0, named["index_rope_interleave"])
        q, weights = index_queries(rows, q, weights, scale * head_scale)
    return q, weights, rotate(rope, angles[positions], 0)


def settle_queries(rows, q, weights, positions, angles, interleaved, factor):
    """Holds pagewarp's queries to the settled ones, and passes those on."""
    ours = quantise_queries(q, weights, positions, angles, interleaved, factor)
    settled = index_queries(rows, rotate(q, angles[positions], 0, interleaved), weights, factor)
    a, b = (codes.float() * scale[..., None] for codes, scale in (ours, settled))
    assert (a - b).nan_to_num().norm() <= 0.02 * b.nan_to_num().norm()
    return settled


def join_for_draft(positions, embeddings, states, embedding_weight, state_weight, eps):
    embeddings = norm(embeddings * (positions > 0)[:, None], embedding_weight, eps)
    return torch.cat([embeddings, norm(states, state_weight, eps)], -1)


def prepare_v4_index_queries(rows, positions, q, angles, weights, scale, head_scale, use_fp4):
    return index_queries(rows, rotate(q, angles[positions], 64), weights, scale * head_scale)


def write_window(rows, q, kv, cache, slots, positions, angles, heads, eps, page_size):
    keys = rows.settle(rotate(kv, angles[positions], 448))
    store_v4_records(cache.unflatten(1, (page_size, -1)), slots, keys)
    q = rotate(norm(q, None, eps), angles[positions], 448)
    return functional.pad(q, (0, 0, 0, heads - q.shape[1]))


def save_states(kv, score, ape, positions, state_cache, slot_mapping, **_):
    store(state_cache, slot_mapping, [kv.float(), score + ape[positions % len(ape)]])


def compress(rows, state_cache, positions, compress_ratio, head_dim, **named):
    """A key is a weighted mean over its tokens and, at 4:1, over the four before them too."""
    slots = named["k_cache_metadata"].slot_mapping
    [ends] = (slots >= 0).nonzero().T
    if not len(ends):
        return
    span, size = compress_ratio * (1 + named["overlap"]), named["block_size"]
    tokens = positions[ends, None] + torch.arange(1 - span, 1)
    table = named["block_table"][named["token_to_req_indices"][ends]]
    states = state_cache[table.gather(1, tokens.clamp(min=0) // size), tokens % size]
    states = states.unflatten(-1, (2, -1, head_dim))
    states = torch.cat([states[:, :compress_ratio, :, 0], states[:, compress_ratio:, :, -1]], 1)
    kv, scores = states.masked_fill(tokens[..., None, None] < 0, 0).unbind(2)
    weights = scores.masked_fill(tokens[..., None] < 0, -torch.inf).softmax(1)
    keys = norm((kv * weights).sum(1), named["rms_norm_weight"].float(), named["rms_norm_eps"])
    keys = rotate(keys, named["cos_sin_cache"][tokens[:, -compress_ratio]], head_dim - 64)
    write = store_v4_records if head_dim == 512 else store_index_keys
    write(named["kv_cache"], slots[ends], rows.settle(keys))


def project_groups(out, positions, angles, first, second, *, n_groups, **_):
    groups = rotate(out, angles[positions], 448, sign=-1).view(len(out), n_groups, -1)
    weight = first.weight.unflatten(0, (n_groups, -1))
    return second(torch.einsum("tgi,goi->tgo", groups, weight).flatten(1))


def route(_, logits, bias, top, *others):
    *_, factor, _ = others
    scores = functional.softplus(logits).sqrt()
    ids = (scores + bias).topk(top).indices
    return functional.normalize(scores.gather(1, ids), p=1) * factor, ids.int()
