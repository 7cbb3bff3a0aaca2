"""What `pagewarp bench` does: list workloads, compile for them, run them, or redraw a saved run."""

import importlib.util
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import torch

import pagewarp
from pagewarp._core import ops
from pagewarp._tools.bench import catalog, saved
from pagewarp._tools.bench.json_fields import BadField
from pagewarp._tools.bench.results import LIBRARIES, OURS, Case, Run, library_of
from pagewarp._tools.bench.runners import Runner, Worker
from pagewarp._tools.bench.workloads import Workload
from pagewarp._tools.messages import Refusal, printable

MOST_JOBS = 64


def list_workloads(file: Path | None, wanted: Sequence[str]) -> None:
    workloads = _workloads(file, wanted)
    suites = max(len(load.suite) for load in workloads)
    names = max(len(load.name) for load in workloads)
    for load in workloads:
        print(f"{load.suite:{suites}}  {load.name:{names}}  {load.describe()}")


def benchmark(
    file: Path | None,
    wanted: Sequence[str],
    device: str,
    folder: Path,
    *,
    skipped: Sequence[str] = (),
    continued: bool = False,
) -> bool:
    """Whether pagewarp ran every workload, and was right. An interrupted run is reported too."""
    workloads = _workloads(file, wanted)
    _check_request(device, skipped)
    _prepare(folder)
    run = _new_run(device)
    if continued and (folder / "results.json").exists():
        run = _earlier_run(folder / "results.json", like=run)
    cases = {case.name: case for case in run.cases}
    done = {(case.name, case.shape) for case in run.cases if not case.problems}
    workloads = [load for load in workloads if (load.name, load.describe()) not in done]
    records = {} if file else catalog.records(run.device)

    runner = Worker(device, skipped) if device == "cuda" else Runner(device, skipped)
    try:
        for load, label in zip(workloads, _labels(workloads), strict=True):
            _say(label, end="")
            case = cases[load.name] = runner.measure(load)
            if case.failure is None and (record := records.get(load.name)):
                case.stand_in(record.peers)
                case.target = record.target
            run.cases = list(cases.values())
            run.packages |= runner.packages
            absent = (run.absent | runner.absent).items()
            run.absent = {library: why for library, why in absent if library not in run.packages}
            _save(run, folder)
            _say(_outcome(case))
    finally:
        runner.close()
        if run.cases:
            _save(run, folder)
            _report(run, folder)
    return all(case.sound for case in run.cases)


def compile_peers(
    file: Path | None, wanted: Sequence[str], device: str, skipped: Sequence[str], jobs: int
) -> None:
    """Runs every variant once, in `jobs` processes, which fills the peers' caches on disk."""
    if not 1 <= jobs <= MOST_JOBS:
        raise Refusal(f"--compile is {jobs}; expected 1 to {MOST_JOBS} processes")
    workloads = _workloads(file, wanted)[::-1]  # The last suites compile the longest.
    _check_request(device, skipped)
    waiting = list(zip(workloads, _labels(workloads), strict=True))
    queue = iter(waiting)

    def work() -> None:
        with closing(Worker(device, skipped, timed=False)) as worker:
            for load, label in queue:
                _say(label + ("  ".join(worker.measure(load).problems) or "ready"))

    with ThreadPoolExecutor(jobs) as threads:
        try:
            for job in [threads.submit(work) for _ in range(jobs)]:
                job.result()
        finally:
            waiting.clear()


def redraw(file: Path, wanted: Sequence[str], folder: Path, tables: Path | None = None) -> None:
    run = _saved_run(file)
    run.cases = catalog.choose(run.cases, wanted)
    _prepare(folder)
    if tables:
        from pagewarp._tools.bench import sections

        tables.write_text(sections.markdown(run), encoding="utf-8")
    _report(run, folder)


def _saved_run(file: Path) -> Run:
    try:
        return saved.from_json(catalog.read_text(file))
    except BadField as error:
        raise Refusal(f"{file} is not a results.json of this command: {error}") from None


def _earlier_run(file: Path, like: Run) -> Run:
    run = _saved_run(file)
    if run.setting != like.setting:
        raise Refusal(f"cannot continue {file}: it is of {run.setting}; expected {like.setting}")
    return run


def _check_request(device: str, skipped: Sequence[str]) -> None:
    peers = [library for library in LIBRARIES if library != OURS]
    for name in skipped:
        if library_of(name) not in peers:
            raise Refusal(f"--skip has {name!r}; expected some of {', '.join(peers)}")
    if device == "cuda" and (reason := ops.why_no_gpu()):
        raise Refusal(f"{reason}; --device cpu runs small workloads on the CPU")


def _labels(workloads: Sequence[Workload]) -> list[str]:
    """The start of each one's line of progress."""
    total, width = str(len(workloads)), max((len(load.name) for load in workloads), default=0)
    numbered = enumerate(workloads, start=1)
    return [f"[{number:{len(total)}}/{total}] {load.name:{width}}  " for number, load in numbered]


def _workloads(file: Path | None, wanted: Sequence[str]) -> list[Workload]:
    return catalog.choose(catalog.read(file or catalog.BUILT_IN), wanted)


def _prepare(folder: Path) -> None:
    """Refuses now what would otherwise fail once the measuring is done."""
    if missing := [name for name in ("matplotlib", "rich") if not importlib.util.find_spec(name)]:
        raise Refusal(f"it needs {' and '.join(missing)}, from the extra pagewarp[bench]")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Refusal(f"cannot write in the folder {folder}: {error.strerror}") from None


def _new_run(device: str) -> Run:
    if device == "cuda":
        name, cudnn = torch.cuda.get_device_name(), torch.backends.cudnn.version()
    else:
        name, cudnn = f"CPU (threads: {torch.get_num_threads()})", None
    return Run(name, pagewarp.__version__, str(torch.__version__), cudnn)


def _say(text: str, end: str = "\n") -> None:
    """Plain lines suit a log, and need no thread that would disturb the timing to redraw them."""
    print(printable(text) + end, end="", file=sys.stderr, flush=True)


def _outcome(case: Case) -> str:
    parts = [f"{case.ours:9.1f} µs"] if case.ours else []
    if case.speedup and (peer := case.best_peer):
        parts.append(f"{case.speedup:.2f} x {peer.name}{' (recorded)' if peer.recorded else ''}")
    return "  ".join(parts + case.problems)


def _save(run: Run, folder: Path) -> None:
    """By a rename, so that the file is whole however the process ends."""
    draft = folder / "results.json.partial"
    draft.write_text(saved.to_json(run), encoding="utf-8")
    draft.replace(folder / "results.json")


def _report(run: Run, folder: Path) -> None:
    """The files come first: standard output may be a pipe that has closed."""
    from pagewarp._tools.bench import chart, table

    (folder / "results.md").write_text(table.markdown(run), encoding="utf-8")
    charts = [folder / "chart.svg", folder / "chart.png"]
    if reason := chart.why_none(run):
        for earlier in charts:
            earlier.unlink(missing_ok=True)
        written = f"{reason}. The table is"
    else:
        chart.draw(run, charts)
        written = "The table and the chart are"
    _say("")
    table.show(run)
    _say(f"{written} in {folder}")
