"""Every way to run an attention workload, each with its check."""

from collections.abc import Sequence
from functools import partial

import torch

from pagewarp._tools.bench import flash_calls, flashinfer_calls, fork_calls, torch_calls
from pagewarp._tools.bench.batch import Batch, Variant
from pagewarp._tools.bench.checks import FP8_TOLERANCE, TOLERANCE, Gradients, Outputs, Trial, Trials
from pagewarp._tools.bench.peers import Peers
from pagewarp._tools.bench.timing import Call
from pagewarp._tools.bench.workloads import Attention

SPACER_FLOATS = 4096


class Examiner:
    """Holds the exact results of a batch, which serve for all of its variants."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._outputs = Outputs(batch)
        self._gradients = Gradients(batch) if batch.load.backward else None

    def trial(self, variant: Variant, tolerance: float = TOLERANCE) -> Trial:
        calls = [variant(layer) for layer in self._batch.layers]
        out = calls[0]()
        error = self._outputs.error(out)
        if self._gradients is None:
            return Trial(self._spaced(calls), error, tolerance)
        inputs, grad_out = self._batch.layers[0][:3], self._gradients.grad_out.view(out.shape)
        backward = partial(torch.autograd.grad, out, inputs, grad_out, retain_graph=True)
        error = max(error, self._gradients.error(backward()))
        return Trial(self._spaced([backward]), error, tolerance, eager=True)

    def _spaced(self, calls: Sequence[Call]) -> Sequence[Call]:
        """In a model an ordinary kernel precedes attention, so two calls never overlap."""
        if not self._batch.load.apart:
            return calls
        counters = torch.zeros(SPACER_FLOATS, device=self._batch.device)

        def after_a_kernel(call: Call) -> object:
            counters.add_(1)
            return call()

        return [partial(after_a_kernel, call) for call in calls]


def trials(load: Attention, device: str, peers: Peers) -> Trials:
    batch = Batch(load, device)
    variants = flash_calls.pagewarp_variants(batch)
    if fa3 := peers.get("fa3"):
        variants |= flash_calls.fa3_variants(fa3, batch)
    if load.page and (flashinfer := peers.get("flashinfer")):
        variants |= flashinfer_calls.variants(flashinfer, batch)
    variants |= fork_calls.variants(peers, batch)
    variants |= torch_calls.variants(batch)

    def tolerance(name: str) -> float:
        widened = name.startswith(flash_calls.WIDENED_QUERIES)
        return FP8_TOLERANCE if load.fp8 and not widened else TOLERANCE

    trial = Examiner(batch).trial
    return {name: partial(trial, variant, tolerance(name)) for name, variant in variants.items()}
