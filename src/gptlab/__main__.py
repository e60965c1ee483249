"""The `gptlab` console script: the same commands as `python -m gptlab.<command>`."""

import argparse
import importlib
import sys

COMMANDS = ("compare", "train", "sample", "evaluate", "report", "export", "cache")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="gptlab", description="Ablations on small language models, with error bars."
    )
    parser.add_argument("command", choices=COMMANDS, help="each has its own --help")
    _run_command(parser.parse_args(sys.argv[1:2]).command, sys.argv[2:])


def train() -> None:
    _run_command("train", sys.argv[1:])


def compare() -> None:
    _run_command("compare", sys.argv[1:])


def _run_command(command: str, arguments: list[str]) -> None:
    sys.path.insert(0, "")  # as `python -m` does, so that custom modules are importable
    importlib.import_module(f"gptlab.{command}").main(arguments)


if __name__ == "__main__":
    main()
