"""Imported by the tests' fork server, so that a sweep forked from it starts and ends quickly.

Such a sweep draws no figures. Sweeps in the tests' own process, or in a new one, still do.
"""

import gptlab.reporting.report
import gptlab.sweeps.command

gptlab.reporting.report.write_figures = lambda *arguments: None
