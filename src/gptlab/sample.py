"""Generate text with a trained model."""

import argparse
import json
import sys
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING

from gptlab.arguments import build_model_parser, open_model
from gptlab.config.sampling import Sampling
from gptlab.errors import GptlabError, handle_command_errors
from gptlab.store.samples import to_line
from gptlab.terminal import escape_control_characters

if TYPE_CHECKING:
    from gptlab.inference.trained import TrainedModel

SAMPLE_SEPARATOR = "\n\n---\n\n"


def main(argv: list[str] | None = None) -> None:
    options = _build_parser().parse_args(argv)
    given = {field.name: getattr(options, field.name) for field in fields(Sampling)}
    with handle_command_errors():
        sampling = asdict(Sampling(**{k: value for k, value in given.items() if value is not None}))
        prompt = _read_prompt(options.prompt_file) if options.prompt_file else options.prompt
        trained = open_model(options)
        lines = trained.config.data.lines
        if lines and options.num_samples is None:
            sampling["num_samples"] = 10
        if lines and options.prompt_file:
            prompt = prompt.removesuffix("\n")  # which an editor adds, and an item lacks
        samples = trained.generate(prompt, only_new=options.only_new, **sampling)
        if len(samples) < sampling["num_samples"]:
            print(
                f"note: found {len(samples):,} new of {sampling['num_samples']:,}: "
                "a higher --temperature gives more.",
                file=sys.stderr,
            )
        if samples or options.json:
            text = (_format_as_json if options.json else _format_as_text)(trained, samples)
            print(escape_control_characters(text) if sys.stdout.isatty() else text, flush=True)


def _build_parser() -> argparse.ArgumentParser:
    parser = build_model_parser("sample", __doc__)
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", default="", help="the text to continue")
    prompt.add_argument("--prompt-file", type=Path, metavar="FILE", help="the same, from a file")
    parser.add_argument("--no-heal", dest="heal", action="store_false", help="keep its last tokens")
    parser.add_argument("--max-tokens", type=int, help="tokens to add at most (default 500)")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this text")
    parser.add_argument("--num-samples", type=int, help="default 1, or 10 for lines")
    parser.add_argument("--only-new", action="store_true", help="only distinct, unseen items")
    parser.add_argument("--temperature", type=float, help="default 1; 0 is greedy")
    parser.add_argument("--top-k", type=int, help="draw from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, help="draw from the likeliest that add up to P")
    parser.add_argument("--seed", type=int, help="default 0")
    parser.add_argument("--json", action="store_true", help="print one JSON array")
    return parser


def _read_prompt(path: Path) -> str:
    limit = 10**6
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            prompt = file.read(limit + 1)
    except UnicodeDecodeError:
        raise GptlabError(f"--prompt-file {path} is not UTF-8 text: save it as that.") from None
    if len(prompt) > limit:
        raise GptlabError(f"--prompt-file {path} is over {limit:,} characters: give only its end.")
    return prompt


def _format_as_text(trained: "TrainedModel", samples: list[str]) -> str:
    """Format `samples`. Items are labelled only on a terminal, so that a file has only items."""
    if not trained.config.data.lines:
        return SAMPLE_SEPARATOR.join(samples)
    rows = list(map(to_line, samples))
    if sys.stdout.isatty() and (seen := _find_seen_samples(trained, samples)) is not None:
        marks = ["seen in training" if sample in seen else "new" for sample in samples]
        rows = [f"{row:<15}\t{mark}" for row, mark in zip(rows, marks, strict=True)]
    return "\n".join(rows)


def _format_as_json(trained: "TrainedModel", samples: list[str]) -> str:
    seen = _find_seen_samples(trained, samples)
    records = [{"text": s} | ({} if seen is None else {"new": s not in seen}) for s in samples]
    return json.dumps(records, ensure_ascii=False)


def _find_seen_samples(trained: "TrainedModel", samples: list[str]) -> set[str] | None:
    """Return the samples that are training items, or None without a list's corpus."""
    corpus = trained.find_corpus() if trained.config.data.lines else None
    return corpus.find_seen_lines(samples) if corpus else None


if __name__ == "__main__":
    main()
