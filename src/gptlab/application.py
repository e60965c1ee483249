"""The Hydra application. A single run goes to `execution/task.py`, and a sweep to its sweeper."""

import os
import sys
from unittest.mock import patch

import hydra

from gptlab.config.compose import translate_hydra_errors
from gptlab.errors import handle_command_errors
from gptlab.execution.invocation import Invocation
from gptlab.execution.task import Task


def run_application(program: str, argv: list[str] | None) -> None:
    with handle_command_errors():
        invocation = Invocation.from_arguments(program, sys.argv[1:] if argv is None else argv)
        application = hydra.main("pkg://gptlab.conf", "config", version_base="1.3")
        with (
            patch.object(sys, "argv", [sys.argv[0], *invocation.hydra_arguments]),
            patch.dict(os.environ, HYDRA_FULL_ERROR="1"),  # raise, for translate_hydra_errors
            translate_hydra_errors(),
        ):
            application(Task(invocation))()
