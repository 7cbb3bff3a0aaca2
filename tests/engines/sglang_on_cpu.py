"""Runs the scheduler of SGLang's CUDA wheel on CPU tensors, with its workers and pools.

SGLang keeps its configuration in globals, so each server lives in a forked process.
"""

import argparse
import atexit
import gc
import multiprocessing
import os
import sys
from array import array
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import Mock, patch

import torch
from sglang.kernels.ops.speculative import cache_locs, spec_tree
from sglang.srt.arg_groups import speculative_hook
from sglang.srt.layers import quantization
from sglang.srt.layers.rotary_embedding import base as rotary
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.models.llama4 import Llama4Attention
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_schedule, publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs

from log_rows import Rows
from pagewarp.integrations.sglang import log

torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
import_module("sglang.srt.models.registry")  # It imports every model: once, and not in each fork.
gc.freeze()  # SGLang collects garbage around each capture, and would walk them all.
atexit.register(gc.unfreeze)  # Or Triton reports its objects as leaked.

FLAGS = """
    --attention-backend pagewarp --device cpu --dtype float32 --skip-tokenizer-init
    --context-length 256 --max-total-tokens 1024 --max-running-requests 3 --mem-fraction-static 0.9
    --chunked-prefill-size 48 --disable-overlap-schedule --grammar-backend none
    --cuda-graph-backend-decode disabled
"""
OVERLAP = " --overlap "  # SGLang's default, for which it has no flag.


class Changed:
    """An object, but for some attributes."""

    def __init__(self, original, **changes):
        vars(self).update(changes, _original=original)

    def __getattr__(self, name):
        return getattr(self._original, name)


@contextmanager
def changed(module, getter, **changes):
    """What `getter` returns has other attributes, as seen from `module`."""
    get = getattr(module, getter)
    with patch.object(module, getter, lambda: Changed(get(), **changes)):
        yield


def forked(function, *arguments):
    """PyTorch remakes its thread pool after a fork. SGLang's loader threads would race to."""
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)) as pool:
        return pool.submit(function, *arguments).result()


def avoid_native_kernels():
    rotary._is_cpu = True  # Or it looks for vLLM's kernel, although it runs the PyTorch form.
    quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config  # Only with a device.
    torch.cuda.synchronize = Mock()  # A draft model calls it when it takes the target's head.
    # That platform has Triton kernels for speculation.
    cache_locs._is_xpu = spec_tree._is_xpu = True
    with patch.dict(sys.modules, {"sgl_kernel.speculative": Mock()}):
        module = import_module("sglang.kernels.ops.speculative.reconstruct_tree")
    module._is_xpu = True
    sys.modules[module.__name__] = module


def resolve(folder, flags):
    """What `sglang serve` makes of its command line."""
    avoid_native_kernels()
    load_plugins()
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    words = ["--model-path", str(folder), *FLAGS.split(), *flags.split()]
    if OVERLAP in flags:
        words = [word for word in words if word not in ("--overlap", "--disable-overlap-schedule")]
        speculative_hook._disable_overlap_schedule_for_cpu = Mock()
    arguments = ServerArgs.from_cli_args(parser.parse_args(words))
    arguments.resolve_once()
    arguments.check_server_args()
    return arguments


def configure(folder, flags):
    """What a scheduler's process does first."""
    arguments = resolve(folder, flags)
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    return arguments


def listen():
    """Returns the rows that pagewarp logs from now on."""
    rows = Rows()
    log.print_info_once = log.print_warning_once = rows
    return rows


def start(folder, flags=""):
    """What `sglang serve` does to get a scheduler."""
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
    arguments = configure(folder, flags)
    scheduler = Scheduler(arguments, PortArgs.init_new(arguments))
    layers = scheduler.tp_worker.model_runner.model.modules()
    ropes = {layer.rotary_emb for layer in layers if isinstance(layer, Llama4Attention)}
    for rope in ropes - {None}:
        rope.register_forward_hook(_rotate_in_place)
    return scheduler


def _rotate_in_place(_, arguments, rotated):
    """As the CUDA kernel does. Llama 4 drops the result."""
    for tensor, result in zip(arguments[1:], rotated, strict=True):
        tensor.copy_(result)


@torch.no_grad()
def generate(scheduler, prompts, tokens, logprobs=True, since=-1, images=None):
    """Returns the finished requests, and the modes of the batches.

    `since` is the place in each prompt from which it too gets log-probabilities. `images` has each
    prompt's multimodal inputs.
    """
    for index, prompt in enumerate(prompts):
        sampling = SamplingParams(temperature=0, max_new_tokens=tokens, ignore_eos=True)
        sampling.normalize(None)
        request = TokenizedGenerateReqInput(
            rid=str(index),
            input_ids=array("q", prompt),
            sampling_params=sampling,
            return_logprob=logprobs,
            logprob_start_len=since,
            top_logprobs_num=0,
            stream=False,
            mm_inputs=images and images[index],
            **dict.fromkeys(("input_text", "input_embeds", "token_type_ids", "token_ids_logprob")),
        )
        scheduler.handle_generate_request(request)
    requests, modes = list(scheduler.waiting_queue), set()
    assert len(requests) == len(prompts)
    pending, lag = [], int(get_schedule().launches_before_result)
    while pending or not all(request.finished() for request in requests):
        plan = scheduler.get_next_batch_to_run(
            running_batch=scheduler.running_batch, last_batch=scheduler.last_batch
        )
        scheduler.running_batch, batch = plan.running_batch, plan.batch_to_run
        if batch:
            result = scheduler.run_batch(batch)
            pending.append((batch.copy() if lag else batch, result))
            modes.add(batch.forward_mode.name)
        if len(pending) > lag or not batch:
            scheduler.process_batch_result(*pending.pop(0))
        scheduler.last_batch = batch
    return requests, modes
