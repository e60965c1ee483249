"""A switch that is added to the schema, and to nothing else."""

import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest

import gptlab

CHECKS = """
from pathlib import Path
from gptlab import api
from gptlab.config.compose import Composer
from gptlab.config.identity import get_identity_settings
from gptlab.config.parsing import to_primitives
from gptlab.huggingface.architectures import ARCHITECTURES
import sys

with Composer().initialize_hydra() as composer:
    neutral = composer.compose_config(["recipe=nanogpt_cpu"])
    on = composer.compose_config(["recipe=nanogpt_cpu", "model.cap=30"])
assert (neutral.model.cap, on.model.cap) == (None, 30)
identities = [get_identity_settings(to_primitives(config)) for config in (neutral, on)]
assert identities[1] == identities[0] | {"model.cap": 30}
assert "model.cap" not in identities[0]
assert not ARCHITECTURES[0].find_incompatible_settings(neutral.model)
incompatible = ARCHITECTURES[0].find_incompatible_settings(on.model)
assert incompatible == ["model.cap=30.0 (needs null)"]
assert api.load(next(Path(sys.argv[1]).glob("norm-*"))).config.model.cap is None
"""


@pytest.mark.slow
def test_it_is_settable_neutral_in_old_runs_and_refused_by_export(tmp_path):
    package = shutil.copytree(Path(gptlab.__file__).parent, tmp_path / "gptlab")
    shutil.copytree(str(resources.files("gptlab.conf")), package / "conf", dirs_exist_ok=True)
    schema, last = package / "config/schema.py", "    ngram_dropout: Probability\n"
    schema.write_text(schema.read_text().replace(last, f"{last}    cap: Positive | None = None\n"))
    released = Path(__file__).parents[1] / "store/format_1"
    subprocess.run([sys.executable, "-c", CHECKS, released], cwd=tmp_path, check=True)
