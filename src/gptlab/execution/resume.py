"""A job in its run directory: whether it may continue there, and how an attempt ended. No torch."""

import contextlib
import platform
import shlex
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from gptlab.config.command_line import shorten_path
from gptlab.config.identity import compute_digest, find_differing_keys, format_value
from gptlab.config.parsing import to_primitives
from gptlab.data.public_corpora import PYDOC_MISMATCH
from gptlab.errors import GptlabError
from gptlab.execution.job import Job
from gptlab.store.files import reject_foreign_directory
from gptlab.store.fingerprint import find_changed_code
from gptlab.store.run import RESULT, Result, RunDirectory

_HASHES = {"data": "the text", "tokenizer": "the tokenizer", "parent": "the model in init_from"}


def load_resumed_job(job: Job) -> Job:
    """Validate `job` against its directory, and return it with an earlier attempt's precision."""
    run = job.run
    reject_foreign_directory(run.path, RESULT, "run directory")
    if not run.exists() or not run.has_config():
        return job
    if job.config.trainer.is_precision_unresolved:
        job = job.replace_trainer(precision=run.read_config()["trainer"]["precision"])
    reject_changed_settings(run, job)
    result = run.read_result()
    changed = find_changed_code(result.code_files, job.code)
    if changed and result.status in ("finished", "diverged"):
        raise GptlabError(
            f"the custom code has changed since {run.path} ended: {', '.join(changed[:5])}.\n"
            "Its result is that of the earlier code: restore the code, or choose another out."
        )
    reject_changed_code(run, job)
    return job


def reject_changed_settings(run: RunDirectory, job: Job, free: Collection[str] = ()) -> None:
    """Raise GptlabError if the identities of `job` and `run` differ, except in code or `free`."""
    result = run.read_result()
    stored = run.read_config()
    before, now = result.compute_identity(stored), job.compute_identity()
    if any(before[key] != now[key] and key not in free for key in ("data", "tokenizer")):
        python_version = result.versions.get("python", platform.python_version())
        is_pydoc = stored["data"]["name"] == job.config.data.name == "pydoc"
        if is_pydoc and python_version != platform.python_version():
            raise GptlabError(
                f"{run.path} was started on Python {python_version}, and {PYDOC_MISMATCH}.\n"
                "Continue it on that version, or choose another out."
            )
        for settings, data in ((before, stored["data"]), (now, vars(job.config.data))):
            settings |= {f"data.{key}": data[key] for key in ("split", "overlap", "reader")}
    changes = [
        f"{_HASHES[key]} has changed"
        if key in _HASHES
        else f"{key} was {format_value(before.get(key))} and is now {format_value(now.get(key))}"
        for key in sorted(find_differing_keys(before, now), key=_HASHES.__contains__)
        if key != "code" and key not in free
    ]
    if changes:
        more = f" (and {len(changes) - 3} more)" if len(changes) > 3 else ""
        advice = "Restore that to continue it, or choose another out."
        longer = before["trainer.max_steps"] < now["trainer.max_steps"]
        if longer and result.status == "finished" and not job.arm:
            advice += (
                f" To train it further, set {shlex.quote(f'init_from={shorten_path(run.path)}')} "
                "and a new out, and leave out the model and tokenizer settings."
            )
        raise GptlabError(
            f"{run.path} holds another run: {'; '.join(changes[:3])}{more}.\n{advice}"
        )


def reject_changed_code(run: RunDirectory, job: Job) -> None:
    edited = _find_edited_files(run.read_result(), job.code)
    if edited and not job.config.accept_code_change:
        raise GptlabError(
            f"the code has changed since {run.path} was started: {', '.join(edited[:5])}.\n"
            "Restore it, choose another out, or add accept_code_change=true."
        )


def is_done(job: Job) -> bool:
    if not job.run.exists():
        return False
    result = job.run.read_result()
    lacks_score = job.config.trainer.strided_score and result.val_strided_bpb is None
    return result.status == "diverged" or (result.status == "finished" and not lacks_score)


def open_attempt(job: Job, machine: dict[str, Any] | None = None) -> Result:
    """Mark the run as `running`. Call this and `record_end` with the directory's lock held."""
    load_resumed_job(job)  # again: another process may have been here since
    result = replace(_make_initial_result(job), **machine or {})
    job.run.write_result(result)
    job.run.write_config(to_primitives(job.config))
    job.snapshot.write_directory(job.run.source)
    return result


def record_end(run: RunDirectory, error: str | None) -> Result:
    """Return the result, after recording `failed` or `interrupted` if the ranks recorded no end."""
    result = run.read_result()
    if result.status == "running":
        result.status, result.error = "failed" if error else "interrupted", error
        with contextlib.suppress(GptlabError):  # the disk may be what failed
            run.write_result(result)
    return result


def _make_initial_result(job: Job) -> Result:
    if not job.run.exists() or not job.run.has_config():
        return job.make_result()
    result = replace(job.run.read_result(), status="running", error=None)
    if edited := _find_edited_files(result, job.code):
        change: dict[str, Any] = {"step": result.steps, "from": result.code_fingerprint}
        result.code_changes.append(change | {"files": edited})
        result.code_files, result.code_fingerprint = job.code, compute_digest(job.code)
    return result


def _find_edited_files(result: Result, code: dict[str, str]) -> list[str]:
    """Return the changed names in `code`, including files added to or removed from gptlab."""
    package = [n for n in find_differing_keys(result.code_files, code) if n.startswith("gptlab/")]
    return [*find_changed_code(result.code_files, code), *package]
