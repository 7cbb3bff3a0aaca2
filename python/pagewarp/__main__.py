"""The `pagewarp` command, which is also `python -m pagewarp`."""

import argparse
import importlib
import io
import os
import pkgutil
import signal
import sys
from typing import NoReturn

from pagewarp import __version__
from pagewarp._tools import commands
from pagewarp._tools.messages import Refusal, printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # It may quote an argument.


def _parser() -> argparse.ArgumentParser:
    # It would look for abbreviations among the arguments of `shim run`'s program too.
    parser = _Parser(prog="pagewarp", allow_abbrev=False)
    parser.add_argument("--h", "--he", "--hel", action="help", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"pagewarp {__version__}")
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    for _, name, _ in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{name}")
        command = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _main() -> None:
    arguments = _parser().parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An ASCII locale is no reason to stop.
    try:
        arguments.run(arguments)
        print(end="", flush=True)  # A closed pipe must show here, and not as Python exits.
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except MemoryError:
        sys.exit(f"pagewarp {arguments.command}: the host is out of memory")
    except (Refusal, OSError) as error:
        lines = printable(str(error)).splitlines()
        sys.exit("\n".join(f"pagewarp {arguments.command}: {line}" for line in lines))


if __name__ == "__main__":
    _main()
