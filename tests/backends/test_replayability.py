"""Custom code whose Python matters at every step must run eagerly, wherever it keeps its state."""

import sys
from pathlib import Path

import pytest
from commands import TINY, has_same_weights, mark_slow, read_result, read_table
from configs import VOCAB, compose_config

from gptlab import api
from gptlab.backends.replayability import find_replay_obstacle

ROOT = Path(__file__).parents[2]
PARTS = """
import itertools, os, random, time
import torch
from gptlab.models import MLP, log_figure
import part_state

def make_part(get_scale):
    class Part(MLP):
        def forward(self, x):
            return super().forward(x) * get_scale(self)
    return Part

def make_counter():
    count = 0
    def advance(part):
        nonlocal count
        count += part.training
        return count < 5000
    return advance

def advance_in_class(part):
    type(part).count = getattr(type(part), "count", 0) + 1
    return part.count < 5000

def advance_in_other_file(part):
    part_state.count += part.training
    return float(part_state.count > 10)

def schedule(step, max_steps):
    part_state.count = step
    return 1.0

ITERATOR, TENSOR, GENERATOR = itertools.count(), torch.zeros(()), random.Random(0)
Closure = make_part(make_counter())
InClass = make_part(advance_in_class)
OtherFile = make_part(advance_in_other_file)
Iterator = make_part(lambda part: next(ITERATOR) < 5000)
InTensor = make_part(lambda part: TENSOR.add_(1) < 5000)
Skipping = make_part(lambda part: random.random() < 0.9999)
PrivateGenerator = make_part(lambda part: GENERATOR.random() < 0.9999)
Clock = make_part(lambda part: time.time() > 0)
Scheduled = make_part(lambda part: part_state.count < 5000)
Branching = make_part(lambda part: 1 if part.up.weight.max() < 1e9 else 0)

class InBuffer(MLP):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.register_buffer("level", torch.zeros(()))
    def forward(self, x):
        self.level += self.training
        return super().forward(x)

class ReadInValidation(MLP):
    level = torch.zeros(())
    def forward(self, x):
        if self.training:
            self.level = x.detach().mean()
        return super().forward(x if self.training else x - self.level)

class Shuffling(MLP):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.order = torch.randperm(config.n_embd)
    def forward(self, x):
        return super().forward(x[..., self.order])

class Caching(MLP):
    table = None
    def forward(self, x):
        if self.table is None:
            self.table = torch.linspace(1, 2, x.size(-1))
        return super().forward(x * self.table)

class Warmup(MLP):
    def forward(self, x, context):
        log_figure("step_index", context.step)
        log_figure("progress", context.progress)
        return super().forward(x) * (context.step > 9)
"""


@pytest.fixture(autouse=True)
def parts(gptlab):
    Path("stateful_parts.py").write_text(PARTS)
    Path("part_state.py").write_text("count = 0")
    yield
    for name in ("stateful_parts", "part_state"):
        sys.modules.pop(name, None)


def find_obstacle(*overrides):
    config = compose_config.__wrapped__(
        *TINY, "model.dropout=0.1", "trainer.max_steps=9", *overrides
    )
    return find_replay_obstacle(config, {"overrides": str(overrides)}, VOCAB)


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        *(
            (name, "keeps state")
            for name in ("Closure", "InBuffer", "ReadInValidation", "Skipping")
        ),
        *(mark_slow(name, "keeps state") for name in ("InClass", "OtherFile", "InTensor")),
        *(mark_slow(name, "") for name in ("Iterator", "PrivateGenerator", "Clock")),
        ("Shuffling", "outside its buffers"),
        ("Branching", "depends on the values"),
    ],
)
def test_state_is_found_wherever_it_is_stored(part, reason):
    obstacle = find_obstacle(f"model.mlp=stateful_parts.{part}")
    assert obstacle and reason in obstacle


def test_state_that_a_schedule_shares_with_the_model_is_found():
    shared = "model.mlp=stateful_parts.Scheduled", "optim.schedule=stateful_parts.schedule"
    assert "keeps state" in find_obstacle(*shared)


def test_stateless_code_keeps_its_compiled_step(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    examples = "model.attention=examples.value_residual.ValueResidual"
    assert not find_obstacle(examples, "objective=examples.z_loss.z_loss")
    patterned = "model.mlp=[stateful_parts.Caching,stateful_parts.Warmup]"
    convolution = "model.attention=examples.short_convolution.ShortConvolution"
    assert not find_obstacle(patterned, convolution, "model.n_layer=2")
    routed = find_obstacle("model.mlp=examples.mixture_of_experts.MixtureOfExperts")
    assert "depends on the values" in routed


def test_a_counter_and_context_step_give_the_same_run(gptlab, monkeypatch):
    """The checks before training must neither advance the counter nor freeze it."""
    monkeypatch.setattr("gptlab.execution.checks.shutil.which", lambda _: "g++")
    base = [*TINY, "trainer.accelerator=cpu"]
    gptlab("train", *base, "model.mlp=stateful_parts.OtherFile", "compile=true", "out=counter")
    assert "keeps state" in read_result("counter")["declined"]["compile"]
    gptlab("train", *base, "model.mlp=stateful_parts.Warmup", "out=context")
    assert has_same_weights("counter", "context")
    rows = read_table("context/metrics.csv")
    assert [float(row["step_index"]) for row in rows] == [9, 19]
    assert (float(rows[0]["progress"]), float(rows[1]["val_progress"])) == pytest.approx((0.45, 1))
    loaded = api.load("context", trust_code=True, device="cpu")
    assert loaded.evaluate().loss == pytest.approx(read_result("context")["val_loss"], abs=1e-6)
