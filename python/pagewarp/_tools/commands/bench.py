"""Check and time pagewarp beside other libraries, and write a table, JSON and a chart."""

import argparse
from pathlib import Path

from pagewarp._tools.messages import Refusal, require_library

DEFAULT_FOLDER = Path("pagewarp-bench")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="suites or workloads (default: all)")
    add(
        "--workloads",
        type=Path,
        metavar="FILE",
        help="a JSON Lines file of workloads, in place of the built-in ones",
    )
    add("--list", action="store_true", help="print the workloads, and run nothing")
    add("--device", choices=("cuda", "cpu"), help="default: cuda; cpu takes small workloads only")
    add("--out", type=Path, metavar="FOLDER", help=f"where to write (default: {DEFAULT_FOLDER})")
    add(
        "--redraw",
        type=Path,
        metavar="JSON",
        help="make the table and the chart again from a results.json, beside it or in --out",
    )
    add(
        "--tables",
        type=Path,
        metavar="FILE",
        help="with --redraw: write a Markdown table for each suite, and one of the losses",
    )
    add(
        "--compile",
        type=int,
        metavar="JOBS",
        help="fill the peers' compile caches from this many processes, and time nothing",
    )
    add(
        "--continue",
        action="store_true",
        dest="continued",
        help="keep what the folder's results.json has without a problem, and run the rest",
    )
    add(
        "--skip",
        type=lambda names: names.split(","),
        action="extend",
        default=[],
        metavar="PEER,...",
        help="leave out these peers or variants",
    )


def run(arguments: argparse.Namespace) -> None:
    require_library()
    from pagewarp._tools.bench import command

    _check_combination(arguments)
    file, names, folder = arguments.workloads, arguments.names, arguments.out
    device, skipped = arguments.device or "cuda", arguments.skip
    if saved := arguments.redraw:
        command.redraw(saved, names, folder or saved.parent, arguments.tables)
    elif arguments.list:
        command.list_workloads(file, names)
    elif arguments.compile is not None:
        command.compile_peers(file, names, device, skipped, arguments.compile)
    elif not command.benchmark(
        file,
        names,
        device,
        folder or DEFAULT_FOLDER,
        skipped=skipped,
        continued=arguments.continued,
    ):
        raise Refusal("pagewarp was wrong or did not run on some workloads; see under the table")


def _check_combination(arguments: argparse.Namespace) -> None:
    compiling = arguments.compile is not None
    if arguments.redraw:
        if arguments.workloads or arguments.list or arguments.device:
            raise Refusal("--redraw runs nothing, so it takes no --workloads, --list or --device")
        if compiling or arguments.continued or arguments.skip:
            raise Refusal("--redraw runs nothing, so it takes no --compile, --continue or --skip")
    elif arguments.tables:
        raise Refusal("--tables are made from a saved run; name its results.json with --redraw")
    if compiling and (arguments.out or arguments.continued):
        raise Refusal("--compile saves no results, so it takes no --out or --continue")
