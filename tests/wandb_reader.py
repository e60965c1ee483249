"""Offline W&B runs, read back as the service would receive them."""

import json
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True)
class OfflineRun:
    directory: Path
    text: str
    """Every record, for checks on what is not uploaded."""
    id: str
    name: str
    tags: list[str]
    project: str
    group: str | None
    job_type: str
    config: dict
    history: list[dict]
    summary: dict
    exit_code: int | None

    def get_curve(self, key, against="step"):
        return [(row[against], row[key]) for row in self.history if key in row]

    def get_file(self, key):
        """The file of a logged table or image, or None."""
        path = self.summary.get(f"{key}.path")
        return path and self.directory / "files" / path

    def read_table(self, key):
        """A logged table's rows as dicts, or None."""
        if not self.get_file(key):
            return None
        table = json.loads(self.get_file(key).read_bytes())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def read_offline_runs(directory):
    """Every offline run in or under a run or sweep directory, in the order of their paths."""
    return [
        _read_run(path) for path in sorted(Path(directory).glob("**/wandb/offline-run-*/*.wandb"))
    ]


def _read_run(path):
    # `wandb leet` only starts this program, after a second of imports.
    core = Path(find_spec("wandb").origin).parent / "bin" / "wandb-core"
    text = subprocess.run(
        [core, "leet", "inspect", "--no-observability", "--json", "--run-file", path],
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    records = [json.loads(line) for line in text.splitlines()]

    def select_records(kind):
        return [record[kind] for record in records if record["type"] == kind]

    run = select_records("run")[0]
    return OfflineRun(
        directory=path.parent,
        text=text,
        id=run["run_id"],
        name=run["display_name"],
        tags=run.get("tags", []),
        project=run["project"],
        group=run.get("run_group"),
        job_type=run["job_type"],
        config=run["config"]["update"],
        history=[history["item"] for history in select_records("history")],
        summary={
            k: v for summary in select_records("summary") for k, v in summary["update"].items()
        },
        exit_code=next((end["exit_code"] for end in select_records("exit")), None),
    )
