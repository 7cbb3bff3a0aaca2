"""vLLM's engine on two processes, each of which runs it as one rank, as under torchrun."""

import multiprocessing
import os
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from vllm import LLM, SamplingParams, _custom_ops
from vllm.v1.attention.ops import dcp

import vllm_on_cpu
import vllm_sparse_on_cpu

RANKS = 2
# These take longer to import than an engine takes to run, so all ranks fork from one import.
_PRELOADED = [
    "pagewarp.integrations.vllm.latent",
    "transformers.models.llama.modeling_llama",
    "vllm.compilation.backends",
    "vllm.entrypoints.llm",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.deepseek_mtp",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.transformers",
    "vllm.v1.worker.cpu_worker",
]


def generate(folder, prompts, **options):
    """Each rank's results and metrics, for the model in `folder`. A failure ends both ranks.

    Steps are padded, and decoding reads only the buffers that a full CUDA graph would.
    """
    multiprocessing.set_forkserver_preload(_PRELOADED)
    arguments = folder, prompts, options
    torch.multiprocessing.start_processes(_generate, arguments, RANKS, start_method="forkserver")
    return [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(RANKS)]


def _generate(rank, folder, prompts, options):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    # vLLM keeps a group that it finds. Its own store would listen on every interface.
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=90), RANKS, rank)
    patch = pytest.MonkeyPatch()
    vllm_on_cpu.install(patch)
    patch.setattr(_custom_ops, "cp_gather_cache", _gather_cache)
    # vLLM counts this kernel's constants in a way that Triton's interpreter lacks, for later calls.
    patch.setattr(dcp.CorrectAttnCPOutKernel.kernel, "constexprs", (), raising=False)
    engine = LLM(
        str(folder),
        tensor_parallel_size=RANKS,
        distributed_executor_backend="external_launcher",
        disable_log_stats=False,
        **options,
    )
    layers = engine.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    assert all(type(layer.impl).__name__.startswith("Pagewarp") for layer in layers)
    runner = engine.llm_engine.model_executor.driver_worker.model_runner
    graphs = vllm_sparse_on_cpu.imitate_graphs(patch, runner)
    sampling = SamplingParams(temperature=0, max_tokens=7, logprobs=0, ignore_eos=True)
    results = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling)
    assert "FULL" in graphs
    metrics = {metric.name: getattr(metric, "value", None) for metric in engine.get_metrics()}
    (folder / f"rank{rank}").write_bytes(pickle.dumps((results, metrics)))
    dist.barrier()


def _gather_cache(src_cache, dst, block_table, cu_seq_lens, batch_size, seq_starts):
    """Only vLLM's CUDA library has this kernel."""
    for request in range(batch_size):
        first, last = cu_seq_lens[request : request + 2]
        rows = src_cache[block_table[request]].flatten(0, 1)
        dst[first:last] = rows[seq_starts[request] :][: last - first]
