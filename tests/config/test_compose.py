import json
import subprocess
import sys
from dataclasses import replace
from importlib import resources
from pathlib import Path

import pytest
import yaml
from configs import compose_config, list_options

from gptlab.config.identity import get_identity_settings
from gptlab.config.parsing import flatten_config, parse_config, to_primitives
from gptlab.config.schema import Config
from gptlab.execution.job import plan_job

MISTAKES = [
    (["model.n_layers=2"], ["model.n_layers", "Did you mean model.n_layer?"]),
    (["lr=0.1"], ["Did you mean optim.lr?"]),
    (["+model.colour=red"], ["model.colour"]),
    (["model.n_head=5"], ["model.n_head=5", "model.n_embd"]),
    (["model.norm=batch"], ["model.norm=batch", "rmsnorm, layernorm, none"]),
    (["model.dropout=1"], ["model.dropout", "under 1"]),
    (["optim.lr=nan"], ["optim.lr", "above 0"]),
    (["seed=-1"], ["seed", "from 0 up"]),
    (["trainer.max_steps=true"], ["trainer.max_steps"]),
    (["trainer.devices=2", "data.batch_size=7"], ["data.batch_size=7", "such as 8"]),
    (["trainer.strategy=fsdp"], ["trainer.strategy=fsdp", "ddp"]),
    (["trainer.max_steps=5", "trainer.max_tokens=50"], ["one budget"]),
    (["model=gtp"], ["model=gtp", "gpt"]),
    (["recipe=small_gpt", "model=bigram", "model.n_layer=2"], ["model.n_layer", "model=bigram"]),
    (["recipe=bigram", "model.n_head=2"], ["model.n_head", "model=bigram"]),
    (["data=text"], ["data.path"]),
    (["data.path=a.txt"], ["data=text"]),
    (["data=text", "data.path=missing.txt"], ["missing.txt"]),
    (["init_from=run", "model.n_layer=2"], ["model.n_layer", "init_from"]),
    (["seed=1,2"], ["add -m"]),
    (["seed"], ["key=value"]),
    (["-m", "model.n_head=2,5"], ["model.n_head=5"]),
    (["-m", "model=gpt,bigram", "model.n_layer=2"], ["model.n_layer", "model=bigram"]),
    (["-m", "seed=range(100000000000)"], ["10,000"]),
    (["-m", "logger=none,wandb"], ["logger", "one value"]),
    (["data.vocab_size=512"], ["data.vocab_size", "data.tokenizer=bpe"]),
    (["data.tokenizer_name=gpt2"], ["data.tokenizer_name", "data.tokenizer=pretrained"]),
    (["-m", "data.vocab_size=300,400"], ["data.vocab_size", "data.tokenizer=bpe"]),
    (["model.ngram_dropout=0.5"], ["model.ngram_dropout", "model.ngram_rows"]),
    (["recipe=small_gpt", "optim.decay_fraction=0.5"], ["optim.decay_fraction", "hold_decay"]),
    (["recipe=small_gpt", "model.init_std=0.5"], ["model.init_std", "model.init=normal"]),
    (["trainer.limit_val_batches=2"], ["limit_val_batches", "scored once"]),
    (["+trainer.max_epochs=2"], ["trainer.max_epochs", "trainer.max_steps"]),
    (["-m", "trainer.max_epochs=1,2"], ["trainer.max_epochs", "trainer.max_steps"]),
    (["+callbacks.c._target_=lightning.pytorch.callbacks.ModelCheckpoint"], ["best checkpoint"]),
    (["+callbacks.c.patience=3"], ["callbacks.c", "import path"]),
    (["trainer.max_time=soon"], ["trainer.max_time"]),
    (["optim.lr=${eval:1/0}"], ["optim.lr", "zero"]),
    (["optim.lr=${eval:'open(1)'}"], ["optim.lr", "not arithmetic"]),
    (["compare.margin=0.1"], ["compare.margin", "gptlab.compare"]),
    (["-m", "optim.lr=interval(0.1,1)"], ["interval", "gptlab.compare"]),
    (["hydra.job.chdir=true"], ["hydra.job.chdir", "out="]),
    (["--config-name", "nothing"], ["no config nothing"]),
    (["experiment=nothing"], ["experiment=nothing", "demo"]),
]


@pytest.mark.parametrize(("arguments", "named"), MISTAKES, ids=lambda value: " ".join(value))
def test_a_mistake_gets_a_short_error_and_leaves_nothing(gptlab, tmp_path, arguments, named):
    error = gptlab("train", *arguments, status=2).err
    assert len(error.splitlines()) <= 2
    assert all(words in error for words in named), error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "--help"],
        ["train", "model.norm=batch"],
        ["sample", "nowhere"],
        ["export", "--help"],
    ],
    ids=" ".join,
)
def test_help_and_mistakes_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gptlab", *arguments]
    imported = subprocess.run(command, capture_output=True, text=True).stderr.split()
    assert "gptlab.errors" in imported
    assert "torch" not in imported
    assert "Traceback" not in imported


def test_overrides_win_over_a_recipe_and_another_optimizer_discards_its_values():
    recipe = compose_config("recipe=nanogpt_cpu")
    changed = compose_config(
        "model.n_layer=7", "recipe=nanogpt_cpu", "data=names", "optim=muon", "optim.lr=0.5"
    )
    assert vars(changed.model) == vars(recipe.model) | {"n_layer": 7}
    assert changed.data == replace(compose_config("data=names").data, block_size=64, batch_size=12)
    assert changed.optim == compose_config("optim=muon", "optim.lr=0.5").optim
    assert changed.trainer == recipe.trainer


@pytest.mark.parametrize(("steps", "has_note"), [(99, True), (100, False)])
def test_a_warmup_longer_than_the_run_gets_a_note(capsys, steps, has_note):
    plan_job(compose_config("recipe=nanogpt_cpu", "data=pydoc", f"trainer.max_steps={steps}"), "")
    assert ("optim.warmup_steps=100 exceeds" in capsys.readouterr().err) == has_note


def test_naming_a_recipes_own_option_keeps_its_values():
    named = compose_config("recipe=nanogpt_cpu", "model=gpt", "data=shakespeare", "optim=adamw")
    assert named == compose_config("recipe=nanogpt_cpu")


def test_recipes_match_their_snapshot():
    snapshot = json.loads(Path(__file__).with_name("recipes.json").read_text())
    found = {}
    for name in list_options("recipe"):
        config = to_primitives(compose_config(f"recipe={name}"))
        found[name] = get_identity_settings(config) | {"data.name": config["data"]["name"]}
    assert found == snapshot


@pytest.mark.parametrize("name", list_options("recipe"))
def test_a_recipe_pins_all_that_affects_the_result(name):
    written = yaml.safe_load(
        resources.files("gptlab.conf").joinpath(f"recipe/{name}.yaml").read_text()
    )
    unpinned = (
        get_identity_settings(to_primitives(compose_config(f"recipe={name}"))).keys()
        - flatten_config(written).keys()
    )
    if "init_from" in written:  # the parent brings these
        unpinned = {key for key in unpinned if not key.startswith(("model.", "data.tokenizer"))}
    assert unpinned <= {"model.name", "optim.name"}


@pytest.mark.parametrize("group", ["model", "optim", "logger"])
def test_every_option_survives_being_written_and_read(group):
    for name in list_options(group):
        config = compose_config(f"{group}={name}")
        assert parse_config(Config, yaml.safe_load(yaml.safe_dump(to_primitives(config)))) == config


def test_cfg_prints_what_would_run(gptlab):
    printed = yaml.safe_load(
        gptlab("train", "recipe=small_gpt", "model=bigram", "--cfg", "job").out
    )
    assert printed["model"] == {"name": "bigram"}
    assert printed["trainer"]["max_steps"] == 5000
