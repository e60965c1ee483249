"""The scheduler: it polls the policy for jobs, starts them, and returns their results to it."""

import copy
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gptlab.analysis.requests import Request
from gptlab.config.command_line import format_resume_command
from gptlab.execution.display import show_overlap
from gptlab.execution.job import Job
from gptlab.execution.launchers.base import Event, Launcher
from gptlab.execution.launchers.local import LocalLauncher
from gptlab.execution.resume import is_done, load_resumed_job
from gptlab.signals import Aborted, StopRequest
from gptlab.store.files import lock_directory
from gptlab.store.run import Result
from gptlab.store.sweep import Entry, SweepRecord
from gptlab.sweeps.manifest import Manifest
from gptlab.sweeps.policies import Policy
from gptlab.sweeps.progress import ProgressView
from gptlab.sweeps.report import print_report
from gptlab.sweeps.reuse import RunCache
from gptlab.terminal import print_line
from gptlab.tracking.client import Tracker


class Sweep:
    def __init__(
        self, manifest: Manifest, policy: Policy, launcher: Launcher, stop: StopRequest
    ) -> None:
        self.manifest, self.directory, self.record = manifest, manifest.directory, manifest.record
        self.policy, self.launcher, self.stop = policy, launcher, stop
        self.tracker = Tracker(policy.arms[0].job.config.logger)
        self.entries: dict[Request, Entry] = {}
        self.jobs: dict[Request, Job] = {}
        self.results: dict[Request, Result] = {}
        self.running: dict[Path, Request] = {}
        self.groups: dict[Path, list[Job]] = {}
        """For each running job: the members of its run group, or just itself."""
        self.requested: set[Request] = set()
        """What the policy has required. Any other job is speculative, and is not published."""
        self.begun: set[Request] = set()
        self.cancelled: set[Request] = set()
        self.saved: SweepRecord | None = None
        self.verdict_rows: list[dict[str, Any]] = []
        self.run_cache: RunCache | None = None
        if isinstance(launcher, LocalLauncher):  # no other knows its hardware before a job starts
            self.run_cache = RunCache(launcher.hardware)

    def run_jobs(self, report: bool) -> int:
        """Run until the policy is done or a signal comes. Return the exit status."""
        self._plan_jobs(self.policy.get_next_jobs({}))  # so that a mistake leaves nothing behind
        again = format_resume_command(self.record.command, self.directory.path)
        with lock_directory(self.directory.path), self.tracker:
            self.manifest.check_unchanged()
            self._save_record()  # first, since it marks the directory as a sweep's
            self.manifest.snapshot.write_directory(self.directory.source)
            print_line(f"continue  {again}")
            for job in {a.job.dataset.corpus.hash: a.job for a in self.policy.arms}.values():
                show_overlap(job)
            self.stop.install_handlers()
            with (
                suppress(Aborted),
                closing(self.launcher),
                closing(ProgressView()) as view,
            ):
                self._run_event_loop(view)
            if self.run_cache:
                self.run_cache.trim_cache()
            if self.stop.signal or self._has_status("interrupted"):
                print_line(f"Interrupted. Continue with:\n  {again}")
                return self.stop.exit_status if self.stop.signal else 0
            if report:
                self.verdict_rows = print_report(self.directory.path)["arms"]
                self.tracker.summarise_sweep(self.directory)
        return int(self._has_status("failed"))

    def _run_event_loop(self, view: ProgressView) -> None:
        changed, waiting = True, 0
        while not self.stop.urgent:
            if changed or self.policy.is_overdue():
                waiting = 0 if self.stop.signal else self._start_next()
                contrast_lines, later = self.policy.get_progress()
                waiting += later
            if not self.running:
                view.refresh_view([], 0, contrast_lines)
                return
            events = self.launcher.wait_for_events()
            changed = any(event.result or event.is_returned for event in events)
            self._handle_events(events, view, waiting)
            groups = {id(group): group for group in self.groups.values()}
            view.refresh_view(list(groups.values()), waiting, contrast_lines, self.policy.deadline)

    def _handle_events(self, events: list[Event], view: ProgressView, waiting: int) -> None:
        ended: dict[int, list[tuple[Event, str]]] = {}
        for event in events:
            path, result = event.job.run.path, event.result
            request = self.running[path]
            if result or event.is_returned:
                del self.running[path]
                group = self.groups.pop(path)
                if result and (request not in self.cancelled or result.status != "interrupted"):
                    self.results[request] = result
                if result and self.run_cache:
                    self.run_cache.save_run(self.jobs[request])
                if result and result.status != "interrupted":
                    summary = self.policy.format_result(request, result)
                    ended.setdefault(id(group), []).append((event, summary))
                self.cancelled.discard(request)
            else:
                self.begun.add(request)
            if request in self.requested and not event.is_returned:
                self._publish_run(request)
        for members in ended.values():
            view.show_ended(members, len(self.running) + waiting)

    def _start_next(self) -> int:
        """Start the required and speculative jobs that fit. Return how many required ones wait."""
        requests = self._poll_policy()
        speculative = (
            self.policy.get_speculative_jobs()
            if requests and not self._has_status("interrupted")
            else []
        )
        busy = set(self.running.values())
        for request in busy - {*requests, *speculative} - self.cancelled:
            self.cancelled.add(request)
            self.launcher.cancel_job(self.jobs[request])
        needed = [request for request in requests if request not in busy]
        speculative = [r for r in speculative if r not in busy and r not in self.results]
        self._start_jobs(needed + self._select_free_members(needed, speculative))
        waiting = len(set(needed) - set(self.running.values()))
        for request in () if waiting else speculative:  # each idle slot takes one
            if self._count_free_members(request.arm) or not self.launcher.has_capacity(
                self.jobs[requests[0]]
            ):
                break
            self._start_jobs(self._plan_speculative([request]))
        return waiting

    def _select_free_members(
        self, needed: list[Request], speculative: list[Request]
    ) -> list[Request]:
        """Return the speculative runs that groups starting now can take at little cost."""
        counts, selected = Counter(request.arm for request in needed), []
        limits = {
            arm: self._count_free_members(arm) for arm in {r.arm for r in speculative if needed}
        }
        for request in speculative:
            counts[request.arm] += 1
            selected += [request] * (counts[request.arm] <= limits.get(request.arm, 0))
        return self._plan_speculative(selected)

    def _count_free_members(self, arm: int) -> int:
        job = next((job for request, job in self.jobs.items() if request.arm == arm), None)
        return self.launcher.count_free_members(job) if job else 0

    def _plan_speculative(self, requests: list[Request]) -> list[Request]:
        if self._plan_jobs(requests):
            self._save_record()
        return [request for request in requests if not self._obtain_result(request)]

    def _poll_policy(self) -> list[Request]:
        """Return the policy's missing jobs, after giving it the results already on disk."""
        while True:
            if self._has_status("interrupted"):  # at trainer.max_time, with no result to decide on
                return [r for r in self.jobs if r in self.requested and r not in self.results]
            # A speculative job's result counts only once it is required.
            requests = self.policy.get_next_jobs(
                {r: self.results[r] for r in self.requested & self.results.keys()}
            )
            new = [request for request in requests if request not in self.requested]
            self._plan_jobs(new)
            self.requested.update(new)
            self._save_record()
            if not new:
                return requests
            for request in new:  # retry a speculative job that failed or was stopped
                self.results.pop(request, None)
            done = [r for r in new if r not in self.running.values() and self._obtain_result(r)]
            self.results |= {request: self.jobs[request].run.read_result() for request in done}
            self.begun.update(done)
            for request in new:
                self._publish_run(request)
            if line := self.policy.format_announcement(len(new), len(done)):
                print_line(line)

    def _start_jobs(self, requests: list[Request]) -> None:
        by_path = {self.jobs[request].run.path: request for request in requests}
        for group in self.launcher.start_jobs([self.jobs[request] for request in requests]):
            for path in (job.run.path for job in group):
                self.running[path], self.groups[path] = by_path[path], group

    def _plan_jobs(self, requests: list[Request]) -> bool:
        """Create a job for each request that has none. Return whether there was any."""
        new = [request for request in requests if request not in self.jobs]
        entered = (
            self.manifest.register_jobs([(self.policy.get_arm(r), r.seed) for r in new])
            if new
            else []
        )
        for request, (entry, job) in zip(new, entered, strict=True):
            self.entries[request], self.jobs[request] = (
                entry,
                self.launcher.resolve_job(load_resumed_job(job)),
            )
        return bool(new)

    def _obtain_result(self, request: Request) -> bool:
        """Return whether the job's run has ended, after copying it from the cache if possible."""
        job = self.jobs[request]
        return is_done(job) or bool(self.run_cache and self.run_cache.restore_run(job))

    def _save_record(self) -> None:
        self.policy.update_record(self.record, self.entries)
        if compare := self.record.compare:
            self.record.compare = replace(compare, baseline_ref=self.manifest.baseline_commit)
        if self.record != self.saved:
            self.directory.write_record(self.record)
            self.saved = copy.copy(self.record)

    def _publish_run(self, request: Request) -> None:
        job = self.jobs[request]
        if request in self.begun:
            self.tracker.follow_run(job.run, self.record.get_group_name(job.tuning), job.arm)
        if request in self.begun and request not in self.running.values():
            self.tracker.release_run(job.run)

    def _has_status(self, status: str) -> bool:
        return any(
            r.status == status for request, r in self.results.items() if request in self.requested
        )
