"""Arms from the user's files at a git revision, in the working tree, or in a stored snapshot."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf, open_dict

from gptlab.config.command_line import get_override_key, quote_value, shorten_path
from gptlab.config.compose import Composer
from gptlab.errors import GptlabError
from gptlab.store.fingerprint import PACKAGE
from gptlab.store.git import Revision, read_revision
from gptlab.store.run import RunDirectory
from gptlab.store.snapshot import Snapshot, to_snapshot_name
from gptlab.store.sweep import REVISION_AXIS
from gptlab.sweeps.plan import PlannedArm, plan_arms
from gptlab.sweeps.spec import SweepSpec

WORKING_TREE = "working-tree"


class ArmPlanner:
    """Plans a sweep's arms, once for each version of the user's files that it compares."""

    def __init__(self, master: DictConfig, overrides: Sequence[str], spec: SweepSpec) -> None:
        self.master, self.overrides, self.spec = master, overrides, spec
        sources = master.hydra.runtime.config_sources
        self.config_directories = {
            source.path: _resolve_config_source(source)
            for source in sources
            if source.schema in ("file", "pkg") and not source.path.startswith("hydra")
        }
        self.main_source = next(source.path for source in sources if source.provider == "main")
        self.revision: Revision | None = None
        self.stored: Snapshot | None = None
        if spec.compare and spec.compare.snapshot:
            self.stored = Snapshot.from_directory(Path(spec.compare.snapshot).expanduser())
            if not self.stored.files or Path(spec.compare.snapshot, "sweep.json").exists():
                raise GptlabError(
                    f"compare.snapshot={spec.compare.snapshot} is not a snapshot: "
                    "give the `source` directory of an earlier comparison."
                )
        if spec.compare and spec.compare.baseline_ref:
            self.revision = _read_user_revision(spec.compare.baseline_ref)
        self.baseline_commit = self.revision.snapshot.commit if self.revision else None
        self.configs = self._read_config_files()

    def plan_arms(self, earlier_axes: Sequence[str], command: str) -> list[PlannedArm]:
        if self.stored:
            arms = self._plan_snapshot_arms(self.stored, earlier_axes, command)
        else:
            composer = Composer.from_hydra_settings(self.master.hydra)
            arms = plan_arms(composer, self.spec.arms, earlier_axes, command)
        if not (revision := self.revision):
            return arms
        label = str(self.baseline_commit)[:7]
        try:
            baselines = self._plan_snapshot_arms(revision.snapshot, earlier_axes, command, revision)
            for name in (name for arm in baselines for name in arm.job.snapshot.files):
                if name not in revision.snapshot.files and revision.is_versioned(Path(name)):
                    raise GptlabError(
                        f"{name} does not exist: commit it, or choose another revision."
                    )
        except GptlabError as error:
            raise GptlabError(f"at revision {label}: {error}") from None
        versions = [*((label, arm) for arm in baselines), *((WORKING_TREE, arm) for arm in arms)]
        return [replace(arm, axes={REVISION_AXIS: name} | arm.axes) for name, arm in versions]

    def validate_checked_arms(self, arms: Sequence[PlannedArm]) -> None:
        """Check that the baseline read the revision's files, and that the working tree differs."""
        if not (revision := self.revision):
            return
        current = [arm.job for arm in arms if arm.axes[REVISION_AXIS] == WORKING_TREE]
        baselines = [arm.job for arm in arms if arm.axes[REVISION_AXIS] != WORKING_TREE]
        setting = f"compare.baseline_ref={self.spec.compare and self.spec.compare.baseline_ref}"
        inputs = {
            n.removeprefix("file:") for job in baselines for n in job.code if n[:5] == "file:"
        }
        for name in {*map(to_snapshot_name, inputs)} & revision.changed - {
            *revision.snapshot.files
        }:
            raise GptlabError(
                f"{name} has changed since {setting}, and git has no version of it of "
                "at most 1 MB: restore it, and give the new version another name."
            )
        if [j.compute_identity() for j in baselines] == [j.compute_identity() for j in current]:
            raise GptlabError(
                f"nothing that this command uses has changed since {setting}: "
                "edit its custom code or configs, or choose an earlier revision."
            )

    def pin_command(self, command: str, snapshot_directory: Path | None) -> str:
        """Return `command` in a form that means the same after later edits and commits."""
        directory = snapshot_directory and shorten_path(snapshot_directory)
        pinned = {"compare.baseline_ref": self.baseline_commit, "compare.snapshot": directory}
        kept = [word for word in shlex.split(command) if not pinned.get(get_override_key(word))]
        return shlex.join([*kept, *(f"{key}={value}" for key, value in pinned.items() if value)])

    def collect_snapshot(self, arms: Sequence[PlannedArm]) -> Snapshot:
        """Return the files that `compare.snapshot` needs in place of the working tree."""
        jobs = [a.job for a in arms if a.axes.get(REVISION_AXIS, WORKING_TREE) == WORKING_TREE]
        return Snapshot(self.configs | {n: c for j in jobs for n, c in j.snapshot.files.items()})

    def _read_config_files(self) -> dict[str, bytes]:
        if self.stored:
            return {n: content for n, content in self.stored.files.items() if n.endswith(".yaml")}
        return {
            to_snapshot_name(path): path.read_bytes()
            for source, directory in self.config_directories.items()
            if source != "gptlab.conf"
            for pattern in ("*.yaml", "*/*.yaml", "*/*/*.yaml")
            for path in directory.glob(pattern)
            if not RunDirectory(path.parent).exists()
        }

    def _plan_snapshot_arms(
        self,
        snapshot: Snapshot,
        axes: Sequence[str],
        command: str,
        revision: Revision | None = None,
    ) -> list[PlannedArm]:
        with snapshot.serve_modules(), self._use_configs(snapshot, revision) as composer:
            master = self.master.copy()
            if selected := [o for o in self.overrides if get_override_key(o) == "experiment"]:
                with open_dict(master):
                    experiment = composer.compose_raw(selected).get("experiment", DictConfig({}))
                    master.experiment = OmegaConf.to_container(experiment)
            spec = SweepSpec.from_config(master, self.overrides, compares=True)
            arms = plan_arms(composer, spec.arms, axes, command)
        return [_set_snapshot(arm, snapshot) for arm in arms]

    @contextmanager
    def _use_configs(self, snapshot: Snapshot, revision: Revision | None) -> Iterator[Composer]:
        """Yield a composer that reads each config directory of the command from `snapshot`."""
        with ExitStack() as stack:
            temporary = Path(stack.enter_context(TemporaryDirectory(prefix="gptlab-")))
            directories = {}
            for source, path in self.config_directories.items():
                files = {
                    str(file.relative_to(path)): content
                    for name, content in snapshot.files.items()
                    if name.endswith(".yaml")
                    and (file := Path(name).resolve()).is_relative_to(path)
                }
                directories[source] = path
                if revision.is_versioned(path) if revision else files:
                    directories[source] = temporary / str(len(directories))
                    Snapshot(files).write_directory(directories[source])
                    directories[source].mkdir(exist_ok=True)
            stack.enter_context(patch.object(GlobalHydra.instance(), "hydra", None))
            hydra.initialize_config_dir(str(directories.pop(self.main_source)), version_base="1.3")
            search = ",".join(quote_value(f"file://{path}") for path in directories.values())
            yield Composer(self.master.hydra.job.config_name, (f"hydra.searchpath=[{search}]",))


def _read_user_revision(ref: str) -> Revision:
    """Read `ref` without gptlab's own source, which every arm takes from the installed package."""
    revision = read_revision(ref)
    files, package = revision.snapshot.files, PACKAGE.resolve()
    for name in [name for name in files if Path(name).resolve().is_relative_to(package)]:
        content, path = files.pop(name), Path(name)
        if not path.is_file() or path.read_bytes() != content:
            raise GptlabError(
                f"{shorten_path(path)} has changed since compare.baseline_ref={ref}, but all arms "
                "run the installed gptlab: restore it, and put the edit in a custom class."
            )
    return revision


def _set_snapshot(arm: PlannedArm, snapshot: Snapshot) -> PlannedArm:
    """Give the check all of `snapshot`: only it finds out which other files custom code reads."""
    files = snapshot.files | arm.job.snapshot.files
    merged = Snapshot(files, snapshot.commit or arm.job.snapshot.commit)
    return replace(arm, job=replace(arm.job, snapshot=merged))


def _resolve_config_source(source: DictConfig) -> Path:
    is_package = source.schema == "pkg"
    return Path(str(resources.files(source.path)) if is_package else source.path).resolve()
