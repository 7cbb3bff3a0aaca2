"""vLLM's decode context parallelism: its ranks, its exchanges, and what pagewarp refuses of it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.distributed.parallel_state import get_dcp_group, get_dcp_world_size_and_rank
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

from pagewarp.integrations._engine_parts import present
from pagewarp.integrations.vllm.divided import DividedStep, Share
from pagewarp.integrations.vllm.layer import Step


def is_divided(cache_spec: Any) -> bool:
    """Only the cache tells: a draft model's layers are built as if for one rank, either way."""
    ranks, _ = get_dcp_world_size_and_rank()
    return ranks > 1 and bool(cache_spec.dcp_sharded)


def own_share(config: Any) -> Share:
    group, interleave = get_dcp_group(), _parallel(config).cp_kv_cache_interleave_size
    return Share(group.rank_in_group, group.world_size, interleave)


def _parallel(config: Any) -> Any:
    """A draft model's own configuration has none of the options by which its cache is divided."""
    if config.parallel_config.decode_context_parallel_size > 1:
        return config.parallel_config
    return config.speculative_config.target_parallel_config


class GroupExchange:
    """An `Exchange` by the back end that `--dcp-comm-backend` names."""

    def __init__(self, config: Any) -> None:
        self._group = get_dcp_group()
        self.rank, self.ranks = self._group.rank_in_group, self._group.world_size
        is_a2a = _parallel(config).dcp_comm_backend == "a2a"
        self._reduce = dcp_a2a_lse_reduce if is_a2a else cp_lse_ag_out_rs

    def gather(self, q: Tensor) -> Tensor:
        gathered: Tensor = self._group.all_gather(q.contiguous(), dim=1)
        return gathered

    def merge(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        width = out.shape[-1]
        if not _is_power_of_two(width):  # vLLM's kernels take no other width.
            out = pad(out, (0, (1 << width.bit_length()) - width))
        out, lse = self._reduce(out, lse.T, self._group, return_lse=True)
        return out[..., :width], lse.T


class DividedSteps:
    """Adds this rank's counts of keys to the steps of a builder."""

    def __init__(self, config: Any, device: torch.device) -> None:
        self._share = own_share(config)
        graphs = config.compilation_config.max_cudagraph_capture_size or 0
        requests = max(config.scheduler_config.max_num_seqs, graphs)
        self._counts = torch.zeros(2, requests, dtype=torch.int32, device=device)

    def divide(self, step: Step, common: Any) -> DividedStep:
        divided = DividedStep(**vars(step), counts=self._counts[:, : len(step.seq_lens)])
        # Every rank must decide alike whether to communicate, so this reads whole lengths.
        if step.max_query_len > 1 and (bounds := common.seq_lens_cpu_upper_bound) is not None:
            queries = common.query_start_loc_cpu.diff()
            divided.has_context = bool((bounds[: len(queries)] != queries).any())
        self.recount(divided)
        return divided

    def recount(self, step: DividedStep) -> None:
        self._share.write_counts(step, step.counts)


def refuse_divided(*tables: Mapping[str, object]) -> None:
    """Raises for those of the obstacles that are there."""
    if obstacles := present(*tables):
        raise ValueError(
            f"pagewarp does not support decode context parallelism with {'; '.join(obstacles)}"
        )


def in_exchange(config: Any, **widths: int) -> dict[str, bool]:
    """What vLLM's kernels for the merge would fail to compile for, at the first request."""
    parallel = _parallel(config)
    ranks = parallel.decode_context_parallel_size
    return {
        f"dcp_comm_backend ag_rs over {ranks} ranks, which is not a power of two (a2a takes any)": (
            parallel.dcp_comm_backend != "a2a" and not _is_power_of_two(ranks)
        ),
        **{
            f"a {name} of {width}, which is not a power of two": not _is_power_of_two(width)
            for name, width in widths.items()
        },
    }


def in_plain_layer(config: Any, layer: Any) -> dict[str, bool]:
    """vLLM checks the KV heads of neither a draft model nor a latent model's plain layers."""
    parallel, is_draft = _parallel(config), layer.is_draft_layer
    model = config.speculative_config.draft_model_config if is_draft else config.model_config
    copies = parallel.tensor_parallel_size // model.get_total_num_kv_heads()
    obstacles = {
        "a sliding window": layer.sliding_window is not None,
        "ALiBi": layer.impl.alibi_slopes is not None,
        "cross-attention": layer.attn_type == AttentionType.ENCODER_DECODER,
        "a layer that shares another's cache": layer.kv_sharing_target_layer_name is not None,
        "KV heads that differ between the ranks of a group": (
            layer.num_kv_heads > 1 or copies % parallel.decode_context_parallel_size or not copies
        ),
    }
    return {in_draft(name) if is_draft else name: bool(there) for name, there in obstacles.items()}


def in_draft(obstacle: str) -> str:
    return f"{obstacle}, in a draft model (set draft_decode_context_parallel_size to 1)"


def _is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1
