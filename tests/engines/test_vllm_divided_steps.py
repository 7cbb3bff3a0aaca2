"""What the builders make of a divided cache, and what they refuse, on the second of some ranks."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention import (
    Attention,
    ChunkedLocalAttention,
    CrossAttention,
    EncoderOnlyAttention,
)
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from pagewarp.integrations.vllm.backend import PagewarpBackend
from pagewarp.integrations.vllm.layer import Step
from test_vllm_layer import config  # noqa: F401

DIVIDED = AttentionSpec(block_size=16, num_kv_heads=1, head_size=64, dtype=torch.bfloat16)
REFUSAL = "pagewarp does not support decode context parallelism with "


@pytest.fixture
def divided(config, monkeypatch):  # noqa: F811
    """The model has two KV heads, so pairs of the four ranks have the same one."""
    monkeypatch.setattr(parallel_state, "_DCP", SimpleNamespace(world_size=2, rank_in_group=1))
    config.parallel_config.tensor_parallel_size = 4
    config.parallel_config.decode_context_parallel_size = 2
    return config


def builder_for(config, layer, spec=DIVIDED):  # noqa: F811
    return layer.get_attn_backend().get_builder_cls()(spec, ["layer"], config, "cpu")


def build(builder, queries, lengths, ranges=None):
    offsets, lengths = torch.tensor([0, *queries]).cumsum(0).int(), torch.tensor(lengths).int()
    common = CommonAttentionMetadata(
        query_start_loc=offsets,
        query_start_loc_cpu=offsets,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(queries),
        num_actual_tokens=sum(queries),
        max_query_len=max(queries),
        max_seq_len=int(lengths.max()),
        block_table_tensor=None,
        slot_mapping=None,
        mm_req_doc_ranges=ranges,
    )
    return builder.build(0, common)


def test_counts_last_for_a_graph_and_follow_a_drafter(divided):
    divided.parallel_config.cp_kv_cache_interleave_size = 4
    builder = builder_for(divided, Attention(2, 64, 0.2, 1, prefix="layer"))
    captured = build(builder, [9, 3, 0], [9, 3, 0])
    assert (captured.counts.tolist(), captured.has_context) == ([[4, 0, 0], [0, 0, 0]], False)
    assert build(builder, [9, 3, 0], [9, 4, 0]).has_context  # Only the other rank has that key.
    step = build(builder, [1, 1, 0], [13, 4, 0])
    assert captured.counts.tolist() == [[5, 0, 0], [4, 0, 0]]
    step.seq_lens[:2] += 1
    builder.update_draft_decode_metadata(step)
    assert captured.counts.tolist() == [[6, 1, 0], [5, 0, 0]]


@pytest.mark.parametrize(
    ("kind", "spec"),
    [(Attention, replace(DIVIDED, dcp_sharded=False)), (EncoderOnlyAttention, DIVIDED)],
)
def test_a_whole_cache_or_none_is_left_alone(divided, kind, spec):
    layer = kind(4, 64, 0.2, num_kv_heads=2, per_layer_sliding_window=20, prefix="layer")
    assert type(build(builder_for(divided, layer, spec), [3], [3])) is Step


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        (Attention, {"per_layer_sliding_window": 20}, "a sliding window"),
        (Attention, {"num_kv_heads": 2}, "KV heads that differ"),
        (Attention, {"alibi_slopes": [0.5, 0.25], "attn_backend": PagewarpBackend}, "ALiBi"),
        (CrossAttention, {}, "CrossAttention; cross-attention"),
        (ChunkedLocalAttention, {"attention_chunk_size": 32}, "ChunkedLocalAttention"),
    ],
)
def test_a_layer_is_refused_by_name(divided, kind, options, reason):
    layer = kind(2, 64, 0.2, **{"num_kv_heads": 1, "prefix": "layer"} | options)
    with pytest.raises(ValueError, match=REFUSAL + reason):
        builder_for(divided, layer)


def test_ranges_that_a_model_did_not_announce_are_refused(divided):
    builder = builder_for(divided, Attention(2, 64, 0.2, 1, prefix="layer"))
    with pytest.raises(ValueError, match=REFUSAL + "image ranges"):
        build(builder, [9], [9], {0: [(2, 5)]})


def test_a_drafts_own_obstacles_are_refused_with_a_remedy(divided):
    layer = Attention(2, 64, 0.2, 1, prefix="layer")
    layer.is_draft_layer, layer.kv_sharing_target_layer_name = True, "target"
    draft = SimpleNamespace(get_total_num_kv_heads=lambda: 4)
    divided.speculative_config = SimpleNamespace(draft_model_config=draft)
    with pytest.raises(ValueError, match=r"shares another's cache.*KV heads.*set draft_decode"):
        builder_for(divided, layer)


def test_three_ranks_need_all_to_all(divided):
    parallel, layer = divided.parallel_config, Attention(2, 64, 0.2, 1, prefix="layer")
    parallel.tensor_parallel_size, parallel.decode_context_parallel_size = 6, 3
    with pytest.raises(ValueError, match=REFUSAL + "dcp_comm_backend ag_rs over 3 ranks"):
        builder_for(divided, layer)
    parallel.dcp_comm_backend = "a2a"
    builder_for(divided, layer)


@pytest.mark.parametrize(
    ("changes", "drafts", "reason"),
    [
        ({"kv_lora_rank": 384}, 3, "a kv_lora_rank of 384"),
        ({"v_head_dim": 96}, 3, "a v_head_dim of 96"),
        ({"impl": SimpleNamespace(dcp_world_size=1)}, 3, "latent attention, in a draft model"),
        ({}, 64, "drafts of 65 queries"),
    ],
)
def test_a_latent_layer_is_refused_by_name(divided, changes, drafts, reason):
    from pagewarp.integrations.vllm.latent import PagewarpMLABuilder

    layer = {"kv_lora_rank": 512, "v_head_dim": 128, "impl": SimpleNamespace(dcp_world_size=2)}
    divided.compilation_config.static_forward_context["layer"] = SimpleNamespace(**layer | changes)
    divided.parallel_config.dcp_comm_backend = "a2a"
    divided.speculative_config = SimpleNamespace(
        num_speculative_tokens=drafts, max_num_new_slots_for_drafting=0
    )
    with pytest.raises(ValueError, match=REFUSAL + reason):
        PagewarpMLABuilder(DIVIDED, ["layer"], divided, "cpu")
