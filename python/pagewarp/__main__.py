"""The `pagewarp` command, which is also `python -m pagewarp`."""

import argparse

from pagewarp import _info


def _main() -> None:
    parser = argparse.ArgumentParser(prog="pagewarp")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    summary = "print the version, the build, the GPU and which back ends are available"
    commands.add_parser("info", help=summary, description=summary).set_defaults(run=_info.run)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    _main()
