"""The report that ends a sweep, in a process that has no torch."""

import gc
import importlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from gptlab.execution.processes import call_in_child


@contextmanager
def preload_report_modules() -> Iterator[None]:
    """Load the report's libraries while another process loads torch."""
    imports = threading.Thread(target=importlib.import_module, args=["gptlab.reporting.report"])
    gc.disable()  # imports create no garbage, and collections would take a fifth of their time
    imports.start()
    try:
        yield
        imports.join()
    finally:
        gc.freeze()
        gc.enable()


def print_report(directory: Path) -> dict[str, Any]:
    """Print the verdict, write the report, and return the content of verdict.json."""
    from gptlab.reporting.gain import compute_gain
    from gptlab.reporting.report import write_verdict

    report = write_verdict([directory])
    report.print_verdict()
    differences = partial(call_in_child, _compute_loss_differences)
    with ThreadPoolExecutor(1) as executor:
        gain = executor.submit(compute_gain, report.verdict, differences)
        report.render_files(get_gain=gain.result)
    report.print_path()
    return report.record


def _compute_loss_differences(pairs: list[tuple[Path, Path]]) -> dict[str, Any]:
    """Compute the differences with custom code trusted, since the sweep has just run it."""
    from gptlab.inference.differences import compute_loss_differences

    return compute_loss_differences(pairs, trust_code=True)
