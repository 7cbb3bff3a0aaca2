"""Every way to run a masked workload, each with its check. Making the mask is not timed."""

import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import pagewarp
from pagewarp._tools.bench import torch_calls
from pagewarp._tools.bench.checks import Trial, Trials, all_finite, relative_error, spread
from pagewarp._tools.bench.draws import Draws
from pagewarp._tools.bench.masks.patterns import MaskMod, seen
from pagewarp._tools.bench.masks.workload import CHECKED_ROWS, Masked
from pagewarp._tools.bench.peers import Peers

# Takes q, k and v, each [1, tokens, heads, dim].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def trials(load: Masked, device: str, peers: Peers) -> Trials:
    mask = load.mask_mod(device)
    ways: dict[str, Callable[[MaskMod, int, str], Attend]] = {"ours": _ours}
    if device == "cpu":
        ways["torch"] = _dense
    elif not peers.skips("flex"):
        torch.compiler.reset()  # After eight masks it would stop compiling them.
        ways["flex/triton"] = flex
        if peers.get("fa4"):
            ways["flex/fa4"] = partial(flex, BACKEND="FLASH")
    trial = _Examiner(load, mask, Draws(device)).trial
    return {
        name: partial(trial, partial(way, mask, load.tokens, device)) for name, way in ways.items()
    }


def _ours(mask: MaskMod, tokens: int, device: str) -> Attend:
    made = pagewarp.make_mask(mask, queries=tokens, keys=tokens, device=device)
    return partial(pagewarp.attention, mask=made)


def _dense(mask: MaskMod, tokens: int, device: str) -> Attend:
    slabs = torch.arange(tokens, device=device).split(CHECKED_ROWS)
    whole = torch.cat([seen(mask, rows, tokens) for rows in slabs])
    return partial(torch_calls.attend, causal=False, mask=whole)


def flex(mask: MaskMod, tokens: int, device: str, **kernel_options: Any) -> Attend:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    config: Any = importlib.import_module("torch._functorch.config")
    config.donated_buffer = False  # Or a backward pass could run only once.
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    blocks = create_block_mask(mask, None, None, tokens, tokens, device=device)
    options = {"block_mask": blocks, "enable_gqa": True, "kernel_options": kernel_options}

    def attend(*inputs: Tensor) -> Tensor:
        out: Tensor = compiled(*(x.transpose(1, 2) for x in inputs), **options)
        return out.transpose(1, 2)

    return attend


class _Examiner:
    """Knows the first KV head's results: some rows forward, or all of them and the gradients."""

    def __init__(self, load: Masked, mask: MaskMod, draws: Draws) -> None:
        self._backward = load.backward
        heads = load.heads, load.kv_heads, load.kv_heads, load.heads
        *inputs, self._grad_out = (draws.normal(1, load.tokens, n, load.dim) for n in heads)
        self._inputs = [x.requires_grad_(load.backward) for x in inputs]
        self._group = load.heads // load.kv_heads
        checked = range(load.tokens) if load.backward else spread(load.tokens, CHECKED_ROWS)
        self._rows = torch.tensor(checked, device=draws.device)

        q, k, v = (self._sample(x).double().requires_grad_(load.backward) for x in inputs)
        outputs = []
        for rows in self._rows.split(CHECKED_ROWS):
            scores = q[:, rows] @ k.mT / math.sqrt(load.dim)
            out = torch.where(seen(mask, rows, load.tokens), scores, -math.inf).softmax(-1) @ v
            if load.backward:
                out.backward(self._sample(self._grad_out)[:, rows].double())
            outputs.append(out.detach())
        self._exact_out = torch.cat(outputs, dim=1)
        self._exact_gradients = [x.grad for x in (q, k, v) if x.grad is not None]

    def trial(self, prepare: Callable[[], Attend]) -> Trial:
        call: Callable[[], Any] = partial(prepare(), *self._inputs)
        out = call()
        gradients: tuple[Tensor, ...] = ()
        errors = [relative_error(self._sample(out)[:, self._rows], self._exact_out)]
        if self._backward:
            call = partial(
                torch.autograd.grad, out, self._inputs, self._grad_out, retain_graph=True
            )
            gradients = call()
            errors += map(relative_error, map(self._sample, gradients), self._exact_gradients)
        error = max(errors) if all_finite(out, *gradients) else math.inf
        return Trial([call], error, eager=self._backward)

    def _sample(self, x: Tensor) -> Tensor:
        """[heads, tokens, dim]: the first KV head, or its query heads."""
        count = self._group if x.shape == self._grad_out.shape else 1
        return x.detach()[0, :, :count].transpose(0, 1)
