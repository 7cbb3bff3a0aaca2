"""What a run measured, and how it compares."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

OURS = "ours"
LIBRARIES = {
    OURS: "pagewarp",
    "fa3": "FlashAttention-3",
    "flashinfer": "FlashInfer",
    "cudnn": "cuDNN",
    "fa2": "FlashAttention-2",
    "torch": "PyTorch",
    "fa4": "FlashAttention-4",
    "vllm-fa3": "vLLM's FA3",
    "flashmla": "FlashMLA",
    "deepgemm": "DeepGEMM",
    "quack": "quack",
    "flex": "FlexAttention",
    "vllm-indexer": "vLLM's indexer",
    "triton": "vLLM's Triton",
    "triton-kernels": "triton_kernels",
    "humming": "Humming",
    "sonic": "SonicMoE",
}
TIE = 2  # Percent. Cards differ by as much.
RECORDED_MARK = "†"
RECORDED_NOTE = f"{RECORDED_MARK} The peer's time was recorded earlier on an H100, not in this run."


def library_of(variant: str) -> str:
    return variant.partition("/")[0]


class Peer(NamedTuple):
    us: float
    name: str
    recorded: bool

    @property
    def mark(self) -> str:
        return RECORDED_MARK if self.recorded else ""


@dataclass
class Case:
    """One workload. A variant is named "library" or "library/way"."""

    name: str
    suite: str
    shape: str
    flops: int
    bytes: int
    us: dict[str, float] = field(default_factory=dict)  # By variant, and only of this run.
    notes: dict[str, float | str] = field(default_factory=dict)  # An error, or why there's no time.
    recorded: dict[str, float] = field(default_factory=dict)  # For libraries that were not tried.
    target: float | None = None
    failure: str | None = None  # Why the workload as a whole did not run.

    def stand_in(self, recorded: dict[str, float]) -> None:
        """A library that was tried keeps its outcome, even if that is a failure."""
        tried = set(map(library_of, self.notes))
        self.recorded = {library: us for library, us in recorded.items() if library not in tried}

    @property
    def ours(self) -> float | None:
        return min((us for name, us in self.us.items() if library_of(name) == OURS), default=None)

    @property
    def best_peer(self) -> Peer | None:
        peers = [
            Peer(us, LIBRARIES[library_of(name)], times is self.recorded)
            for times in (self.us, self.recorded)
            for name, us in times.items()
            if library_of(name) != OURS
        ]
        return min(peers, default=None)

    @property
    def speedup(self) -> float | None:
        ours, peer = self.ours, self.best_peer
        return peer.us / ours if ours and peer else None

    @property
    def behind(self) -> bool:
        """By enough to show in two decimals."""
        return self.speedup is not None and round(self.speedup, 2) < 1

    @property
    def sound(self) -> bool:
        """Whether pagewarp ran, and was right in every variant."""
        notes = (note for name, note in self.notes.items() if library_of(name) == OURS)
        return self.ours is not None and not any(isinstance(note, str) for note in notes)

    @property
    def problems(self) -> list[str]:
        problems = [f"not run: {self.failure}"] if self.failure else []
        for name, note in self.notes.items():
            if isinstance(note, str):
                library, _, way = name.partition("/")
                problems.append(f"{LIBRARIES[library]}{f' ({way})' if way else ''} {note}")
        return problems


def mean_speedup(cases: Iterable[Case]) -> float | None:
    """Geometric, over the cases that have a speed-up."""
    speedups = [case.speedup for case in cases if case.speedup]
    return statistics.geometric_mean(speedups) if speedups else None


def standing(cases: Iterable[Case]) -> str:
    percents = [round(100 * case.speedup) - 100 for case in cases if case.speedup]
    ahead, behind = sum(x > TIE for x in percents), sum(x < -TIE for x in percents)
    return (
        f"Ahead on {ahead}, within {TIE}% on {len(percents) - ahead - behind}, behind on {behind}"
    )


@dataclass
class Run:
    device: str
    pagewarp: str
    torch: str
    cudnn: int | None
    cases: list[Case] = field(default_factory=list)
    # By library, for the peers that do not come with PyTorch: its package, or why it is not timed.
    packages: dict[str, str] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)

    @property
    def suites(self) -> dict[str, list[Case]]:
        suites: dict[str, list[Case]] = {}
        for case in self.cases:
            suites.setdefault(case.suite, []).append(case)
        return suites

    @property
    def setting(self) -> str:
        return f"pagewarp {self.pagewarp} on {self.device}, with PyTorch {self.torch}"

    @property
    def leans_on_records(self) -> bool:
        return any(case.best_peer and case.best_peer.recorded for case in self.cases)
