"""PyTorch in place of the GPU kernels of vLLM's own indexer and sparse attention."""

import sys
from importlib import import_module
from unittest import mock

import torch
from vllm.v1.worker import workspace

INDEXER = "vllm.model_executor.layers.sparse_attn_indexer"
BACKEND = "vllm.v1.attention.backends.mla.flashattn_mla_sparse"


def install(patch):
    for name, stand_in in {
        "ops.cp_gather_indexer_k_quant_cache": gather_keys,
        "fp8_fp4_mqa_logits": prefill_scores,
        "fp8_fp4_paged_mqa_logits": decode_scores,
        "get_indexer_topk": lambda _: Best(),
    }.items():
        patch.setattr(f"{INDEXER}.{name}", stand_in)
    patch.setattr(workspace, "_manager", workspace.WorkspaceManager(torch.device("cpu")))
    op = import_module(INDEXER).SparseAttnIndexer
    patch.setattr(op, "forward_cpu", op.forward_cuda)

    patch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    with patch.context() as absent:  # FlashAttention needs a GPU driver to load.
        absent.setitem(sys.modules, "vllm.vllm_flash_attn.flash_attn_interface", mock.Mock())
        module = import_module(BACKEND)
    patch.setattr(module, "flash_attn_supports_mla", lambda: True)
    patch.setattr(module, "flash_attn_varlen_func", attend)
    backend = module.FlashAttnMLASparseBackend
    patch.setattr(backend, "supported_dtypes", [*backend.supported_dtypes, torch.float32])


def sequence(cache, pages):
    """The codes and the scales in those pages, as bytes."""
    codes, scales = cache[pages].flatten(1).tensor_split([cache.shape[1] * 128], 1)
    return codes.reshape(-1, 128), scales.reshape(-1, 4)


def gather_keys(cache, codes, scales, table, offsets):
    for pages, start, end in zip(table, offsets[:-1], offsets[1:], strict=True):
        parts = (part[: end - start] for part in sequence(cache, pages))
        codes.view(torch.uint8)[start:end], scales[start:end] = parts


def scores(q, weights, codes, scales):
    products = q.float() @ codes.view(torch.float8_e4m3fn).float().T
    return (weights[..., None] * products.relu()).sum(1) * scales.view(torch.float32).flatten()


def prefill_scores(q, keys, weights, starts, ends, width, logits_dtype):
    """A row's first column is its request's first key."""
    everything = scores(q[0], weights, *keys)
    columns = starts[:, None] + torch.arange(width)
    return everything.gather(1, columns.clamp(max=everything.shape[1] - 1))


def decode_scores(q, cache, weights, lengths, table, *_, **__):
    requests = zip(q[0], weights.unflatten(0, q[0].shape[:2]), table, strict=True)
    return torch.cat([scores(*rows, *sequence(cache, pages)) for *rows, pages in requests])


class Best:
    def takes_bf16_logits(self, *_):
        return False

    prefill_takes_bf16_logits = takes_bf16_logits

    def __call__(self, logits, lengths, _, out, top, __):
        self.forward_prefill(logits, None, lengths.flatten(), out, top)

    def forward_prefill(self, logits, _, lengths, out, top):
        for row, length, chosen in zip(logits, lengths.tolist(), out, strict=True):
            chosen[: min(top, length)] = row[:length].topk(min(top, length)).indices


def attend(q, k, v, q_v, block_table, softmax_scale, **_):
    """Pages of one row, with a list of them for each query."""
    rope, latent = (cache[block_table.clamp(min=0), 0, 0] for cache in (k, v))
    logits = (q @ rope.mT + q_v @ latent.mT) * softmax_scale
    return logits.masked_fill(block_table[:, None] < 0, -torch.inf).softmax(-1) @ latent
