"""Where a workload is measured: in this process, or in one that a peer is free to wreck."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from pagewarp._tools.bench.measure import DeviceLost, blank_case, measure
from pagewarp._tools.bench.peers import ENVIRONMENT, Peers
from pagewarp._tools.bench.results import Case
from pagewarp._tools.bench.workloads import Workload

SECONDS_TO_EXIT = 20
LEFTOVER_BYTES = 1 << 30  # Less is not worth a collection, which is slow with vLLM imported.
_INTERRUPTED = 128 + signal.SIGINT
# Not through multiprocessing, whose children hang as they exit if a peer has left a pool open.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m.serve(sys.argv[1])"


class Runner:
    """Measures here, beside PyTorch alone."""

    def __init__(self, device: str, skipped: Sequence[str]) -> None:
        self._device = device
        self._skipped = skipped
        self.packages: dict[str, str] = {}
        self.absent: dict[str, str] = {}

    def measure(self, load: Workload) -> Case:
        return measure(load, self._device, Peers(skipped=self._skipped))

    def close(self) -> None:
        pass


class _Done(NamedTuple):
    case: Case
    packages: dict[str, str]
    absent: dict[str, str]


class Worker(Runner):
    """Measures in a child, beside every peer that it can import.

    If a variant ends the child or costs it the GPU, a new child takes the workload without it.
    """

    def __init__(self, device: str, skipped: Sequence[str], *, timed: bool = True) -> None:
        super().__init__(device, skipped)
        self._timed = timed
        self._child: subprocess.Popen[bytes] | None = None

    def measure(self, load: Workload) -> Case:
        fatal: dict[str, str] = {}
        while not isinstance(outcome := self._ask(load, fatal), Case):
            variant, cause = outcome
            if variant is None:
                case = blank_case(load)
                case.failure = cause
                return case
            fatal[variant] = f"failed: {cause}"
        return outcome

    def close(self) -> None:
        if self._child:
            self._stop()

    def _ask(self, load: Workload, fatal: dict[str, str]) -> Case | tuple[str | None, str]:
        """The case, or which variant was running when the child ended, and why it did."""
        if self._child is None:
            self._start()
        variant, cause = None, None
        try:
            self._pipe.send((load, fatal))
            while not isinstance(message := self._pipe.recv(), _Done | DeviceLost):
                variant = message
            if isinstance(message, _Done):
                self.packages |= message.packages
                self.absent |= message.absent
                return message.case
            cause = f"the GPU was lost to {message}"
        except (EOFError, ConnectionError):
            pass
        if (status := self._stop()) in (_INTERRUPTED, -signal.SIGINT):
            raise KeyboardInterrupt
        return variant, cause or f"its process ended with status {status}"

    def _start(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,  # The peers' chatter stays out of the table.
                pass_fds=[theirs.fileno()],
                env=ENVIRONMENT | os.environ,
            )
        self._pipe.send((self._device, self._skipped, self._timed))

    def _stop(self) -> int:
        child, self._child = self._child, None
        assert child is not None
        self._pipe.close()
        try:
            return child.wait(SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            child.kill()
            return child.wait()


def serve(descriptor: str) -> None:
    """The child's life. It ends when the pipe closes."""
    os.set_inheritable(int(descriptor), False)
    pipe = Connection(int(descriptor))
    try:
        device, skipped, timed = pipe.recv()
        peers = Peers(search=device == "cuda", skipped=skipped)
        while True:
            load, fatal = pipe.recv()
            case = measure(load, device, peers, timed=timed, fatal=fatal, watch=pipe.send)
            if torch.cuda.memory_allocated() > LEFTOVER_BYTES:
                gc.collect()
            torch.cuda.empty_cache()
            pipe.send(_Done(case, peers.packages, peers.absent))
    except DeviceLost as error:
        pipe.send(error)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except (EOFError, ConnectionError):
        pass
