"""Read-only access to the user's git repository."""

import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from gptlab.errors import GptlabError
from gptlab.store.snapshot import MAX_INPUT_BYTES, Snapshot, to_snapshot_name

_SOURCE_SUFFIXES = (".py", ".yaml")
_SUBMODULE_MODE = "160000"
_GIT_OPTIONS = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false")


@dataclass(frozen=True)
class Revision:
    root: Path
    snapshot: Snapshot
    """All Python and YAML files, and the other small files that differ in the working tree."""
    changed: set[str]
    """The snapshot names of the files that differ in the working tree."""
    shared: list[Path]
    """The submodules that are the same in the working tree."""

    def is_versioned(self, path: Path) -> bool:
        """Return whether `path` must come from the revision rather than from the working tree."""
        path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        is_shared = "site-packages" in path.parts or any(map(path.is_relative_to, self.shared))
        return path.is_relative_to(self.root) and not is_shared


def get_head_commit() -> str | None:
    with suppress(GptlabError):
        return _run_git("rev-parse", "--verify", "HEAD").strip()
    return None


def read_revision(ref: str) -> Revision:
    """Read the files at `ref`. A temporary index leaves the user's index and files unchanged."""
    setting = f"compare.baseline_ref={ref}"
    problem = f"{setting} needs a git repository with a commit, in the working directory"
    root = Path(_run_git("rev-parse", "--show-toplevel", problem=problem).removesuffix("\n"))
    problem = f"{setting} is not a revision of {root}: give a commit, branch or tag"
    arguments = "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}"
    commit = _run_git(*arguments, problem=problem).strip()
    changed, names, shared = _list_changed_files(root, commit), [], []
    for line in _run_git("ls-tree", "-rlz", commit, cwd=root).split("\0")[:-1]:
        description, _, name = line.partition("\t")
        mode, _, _, size = description.split()
        if mode == _SUBMODULE_MODE:
            shared += [root / name] * (name not in changed)
        elif name.endswith(_SOURCE_SUFFIXES) or (name in changed and int(size) <= MAX_INPUT_BYTES):
            names.append(name)
    with TemporaryDirectory(prefix="gptlab-") as temporary:
        tree, index = Path(temporary, "tree"), f"{temporary}/index"
        _run_git("read-tree", commit, cwd=root, index=index)
        arguments = "checkout-index", f"--prefix={tree}/", "--quiet", "-z", "--stdin"
        _run_git(*arguments, cwd=root, index=index, stdin="\0".join([*names, ""]))
        names = [name for name in names if (tree / name).is_file()]  # not a dangling symlink
        files = {to_snapshot_name(root / name): (tree / name).read_bytes() for name in names}
    changed = {to_snapshot_name(root / name) for name in changed}
    return Revision(root, Snapshot(files, commit), changed, shared)


def _list_changed_files(root: Path, commit: str) -> set[str]:
    """Run `git diff` on a copy of the index, since it refreshes the index that it reads."""
    with TemporaryDirectory(prefix="gptlab-") as temporary:
        index = root / _run_git("rev-parse", "--git-path", "index", cwd=root).removesuffix("\n")
        with suppress(FileNotFoundError):
            shutil.copy2(index, f"{temporary}/index")
        arguments = "diff", "--name-only", "--no-renames", "-z", commit, "--"
        return {*_run_git(*arguments, cwd=root, index=f"{temporary}/index").split("\0")[:-1]}


def _run_git(
    *arguments: str, cwd: Path | None = None, index: str = "", stdin: str = "", problem: str = ""
) -> str:
    environment = os.environ | ({"GIT_INDEX_FILE": index} if index else {})
    try:
        done = subprocess.run(
            ["git", *_GIT_OPTIONS, *arguments],
            cwd=cwd,
            env=environment,
            input=os.fsencode(stdin),
            capture_output=True,
        )
    except FileNotFoundError:
        raise GptlabError("compare.baseline_ref needs the git command: install it.") from None
    if done.returncode:
        reason = os.fsdecode(done.stderr).strip().partition("\n")[0].removeprefix("fatal: ")
        raise GptlabError(f"{problem or 'git failed'}{reason and f' ({reason})'}.")
    return os.fsdecode(done.stdout)
