"""Runs one workload: checks every variant, and times those that are right."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType

import torch

from pagewarp._tools.bench import attention, products, summarize
from pagewarp._tools.bench.checks import Trial, Trials
from pagewarp._tools.bench.experts import trials as experts
from pagewarp._tools.bench.experts.workload import Experts
from pagewarp._tools.bench.indexer import trials as indexer
from pagewarp._tools.bench.indexer.workload import Indexer
from pagewarp._tools.bench.limits import why_too_large
from pagewarp._tools.bench.masks import trials as masks
from pagewarp._tools.bench.masks.workload import Masked
from pagewarp._tools.bench.peers import Peers
from pagewarp._tools.bench.results import Case
from pagewarp._tools.bench.sparse import trials as sparse
from pagewarp._tools.bench.sparse.workload import Sparse
from pagewarp._tools.bench.timing import Timer, median_microseconds
from pagewarp._tools.bench.workloads import Attention, Product, Workload

# The module whose `trials` has every way to run each kind of workload.
MODULES: dict[type, ModuleType] = {
    Attention: attention,
    Product: products,
    Masked: masks,
    Sparse: sparse,
    Indexer: indexer,
    Experts: experts,
}


class DeviceLost(Exception):
    """Every later call of this process would fail too."""


def blank_case(load: Workload) -> Case:
    return Case(load.name, load.suite, load.describe(), load.flops, load.bytes)


def measure(
    load: Workload,
    device: str,
    peers: Peers,
    *,
    timed: bool = True,
    fatal: Mapping[str, str] | None = None,
    watch: Callable[[str | None], None] = lambda variant: None,
) -> Case:
    """What goes wrong is noted in the case, so that the other workloads still run.

    `watch` hears which variant is running, or None. The `fatal` ones get their note, and no try.
    """
    case = blank_case(load)

    @contextmanager
    def noting_failure(name: str) -> Iterator[None]:
        watch(name)
        try:
            yield
        except Exception as failure:  # Another library may raise anything.
            case.notes[name] = f"failed: {summarize(failure)}"
        _check_device(device)
        watch(None)

    def check() -> Iterator[tuple[str, Trial]]:
        trials: Trials = MODULES[type(load)].trials(load, device, peers)
        for name, attempt in trials.items():
            if name in case.notes or peers.skips(name):
                continue
            with noting_failure(name):
                trial = attempt()
                case.notes[name] = _verdict(trial)
            if not isinstance(case.notes[name], str):
                yield name, trial

    def run() -> None:
        # All run before any is captured: peers share workspaces, which move when they grow.
        right, timers = dict(check()), {}
        for name, trial in right.items() if timed else ():
            with noting_failure(name):
                timers[name] = Timer(trial.calls, device, eager=trial.eager)
        case.us = dict(zip(timers, median_microseconds([*timers.values()]), strict=True))

    case.notes.update(fatal or {})
    case.failure = why_too_large(load, device)
    if case.failure is None:
        try:
            run()
        except torch.OutOfMemoryError:
            case.failure = "the GPU ran out of memory"
        except (RuntimeError, MemoryError) as error:
            case.failure = summarize(error)
            _check_device(device)
    return case


def _verdict(trial: Trial) -> float | str:
    if trial.error < trial.tolerance:
        return round(trial.error, 4)
    return f"wrong: its relative error is {trial.error:.3g}, over {trial.tolerance}"


def _check_device(device: str) -> None:
    """A kernel's fault spoils the context, and a capture that fails spoils the generator."""
    try:
        torch.rand(1, device=device).item()
    except RuntimeError as error:
        raise DeviceLost(summarize(error)) from None
