"""Gives SGLang's own graph runners something to capture and replay on the CPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from sglang.srt.model_executor.graph_shared_output import GraphSharedOutput
from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
from sglang.srt.model_executor.runner import decode_cuda_graph_runner, prefill_cuda_graph_runner
from sglang.srt.model_executor.runner_backend import utils
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    use_breakable_capture_recorder,
)
from sglang.srt.speculative import multi_layer_eagle_draft_extend_cuda_graph_runner as layers
from sglang.srt.speculative.eagle_draft_cuda_graph_runner import EAGLEDraftCudaGraphRunner
from sglang.srt.speculative.eagle_draft_extend_cuda_graph_runner import (
    EAGLEDraftExtendCudaGraphRunner,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Most batches are padded, in tokens and in requests.
GRAPHS = """
    --cuda-graph-backend-prefill full --cuda-graph-bs-prefill 16 48 --cuda-graph-bs-decode 1 3
    --cuda-graph-config {"prefill":{"full_prefill_max_req":3}}
"""


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same operators on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        result = operator(*arguments, **options)
        self.calls.append((operator, arguments, options, result))
        return result

    @torch.inference_mode()
    def replay(self):
        for operator, arguments, options, result in self.calls:
            again = operator(*arguments, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class GraphsOnCpu(utils.FullCudaGraphBackend):
    supports_shared_read_events = False
    replays = 0

    def capture_session(self, stream):
        return nullcontext()

    def capture_one(self, shape_key, forward_fn, capture_inputs=None, post_warmup_hook=None):
        forward_fn()
        with Graph() as self._graphs[shape_key]:
            self._outputs[shape_key] = forward_fn()

    def replay(self, shape_key, static_forward_batch, **kwargs):
        self.replays += 1
        self._graphs[shape_key].replay()
        return self._outputs[shape_key]


class BreakableGraph(Graph):
    """Between its operators it runs the Python functions that SGLang keeps out of a graph."""

    def register_eager_call(self, function):
        self.calls.append((function, (), {}, None))

    def retain_for_replay(self, value):
        return value

    def end_current_segment(self):
        """The calls are one list."""

    begin_next_segment = end_current_segment


class BreakableGraphsOnCpu(utils.BreakableCudaGraphBackend):
    replays = 0
    replay = GraphsOnCpu.replay

    def capture_session(self, stream):
        return self.replay_session()

    def capture_one(self, shape_key, forward_fn, capture_inputs=None, post_warmup_hook=None):
        forward_fn()
        with BreakableGraph() as graph, use_breakable_capture_recorder(graph):
            self._graphs[shape_key], self._outputs[shape_key] = graph, forward_fn()


def _do_without_streams():
    utils.BreakableCudaGraphBackend = BreakableGraphsOnCpu
    utils.FullCudaGraphBackend = GraphsOnCpu
    for module in decode_cuda_graph_runner, prefill_cuda_graph_runner:
        module.get_or_create_global_graph_capture_stream = lambda: None
        module.graph_capture = lambda stream: nullcontext(SimpleNamespace(stream=stream))
    for module in decode_cuda_graph_runner, prefill_cuda_graph_runner, cuda_graph_setup, layers:
        module.get_available_gpu_memory = lambda *_, **__: 1.0


def capture_prefill(runner):
    _do_without_streams()
    runner.device = torch.device("cpu")  # SGLang leaves graphs out where this is the string.
    runner.init_prefill_cuda_graph()
    return runner.prefill_cuda_graph_runner.backend


def capture_decode(runner):
    """Under speculation, these are the graphs of verification."""
    _do_without_streams()
    runner.device = torch.device("cpu")
    runner.graph_shared_output = GraphSharedOutput(device="cpu", max_rows=64)
    runner.decode_cuda_graph_runner = decode_cuda_graph_runner.DecodeCudaGraphRunner(runner)
    return runner.decode_cuda_graph_runner.backend


def capture_draft(worker):
    """Captures the graphs of all of a draft model's decoding steps."""
    _do_without_streams()
    worker.cuda_graph_runner = EAGLEDraftCudaGraphRunner(worker)
    return worker.cuda_graph_runner.backend


def capture_draft_extend(worker):
    """Captures the graphs in which a draft model catches up with the verified tokens."""
    _do_without_streams()
    worker.draft_runner.graph_shared_output = GraphSharedOutput(device="cpu", max_rows=64)
    worker.cuda_graph_runner_for_draft_extend = EAGLEDraftExtendCudaGraphRunner(worker)
    return worker.cuda_graph_runner_for_draft_extend.backend


def capture_draft_layers(worker):
    """Captures a graph for each layer of a multi-layer EAGLE draft."""
    _do_without_streams()
    layers.check_cuda_graph_backend = lambda phase, disabled: False
    steps = layers.MultiLayerEagleMultiStepDraftExtendCudaGraphRunner(worker)
    worker.cuda_graph_runner_for_draft_extend = steps
    return [runner.backend for runner in steps.runners]
