"""The flags of every command that opens a trained model."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from gptlab.errors import GptlabError
from gptlab.runtime import prepare_torch_import
from gptlab.store.run import find_checkpoint

if TYPE_CHECKING:
    from gptlab.inference.scoring import Score
    from gptlab.inference.trained import TrainedModel


def build_model_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"gptlab {command}", description=description)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run directory or a checkpoint")
    parser.add_argument("--checkpoint", choices=["last", "best"], default="last")
    if command != "export":
        parser.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")
    parser.add_argument("--trust-code", action="store_true", help="import its custom classes")
    parser.add_argument("--accept-code-change", action="store_true", help="even if they changed")
    return parser


def open_model(options: argparse.Namespace) -> "TrainedModel":
    path = find_checkpoint(options.run, options.checkpoint)
    with prepare_torch_import():
        from gptlab.inference.trained import TrainedModel

    return TrainedModel.from_checkpoint(
        path, options.trust_code, options.device, options.accept_code_change
    )


def add_text_flags(parser: argparse.ArgumentParser, purpose: str) -> None:
    text = parser.add_mutually_exclusive_group()
    text.add_argument("--text", type=Path, metavar="FILE", help=purpose)
    text.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--column", help="the column of FILE, if it is a table")
    parser.add_argument("--encoding", default="utf-8", help="the encoding of FILE")
    parser.add_argument("--quoting", choices=["auto", "csv", "none"], default="auto")


def score_text(trained: "TrainedModel", options: argparse.Namespace, strided: bool) -> "Score":
    if options.text is None:
        return trained.evaluate(strided, options.split)
    file = options.text.expanduser()
    try:
        return trained.score_file(file, strided, options.column, options.encoding, options.quoting)
    except GptlabError as error:  # its advice names the settings of training
        raise GptlabError(re.sub(r"data\.(column|encoding|quoting)", r"--\1", str(error))) from None
