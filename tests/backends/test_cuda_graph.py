"""The step that a GPU replays, tested without one: a stand-in replays into fixed addresses."""

from contextlib import nullcontext

import pytest
import torch
from commands import TINY, read_result, read_table
from configs import compose_config, list_options

from gptlab.backends.cuda_graph import CudaGraphBackend
from gptlab.backends.eager import EagerBackend
from gptlab.backends.eligibility import is_eligible
from gptlab.data.batches import Batch
from gptlab.execution.job import plan_job
from gptlab.models.build import construct_model, count_dense

LINES = ["data=lines", "data.path=words.txt", "data.batch_size=8", *TINY[3:]]


@pytest.fixture(autouse=True)
def words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "words.txt").write_text(
        "\n".join(str(7**n % 10 ** (n % 9 + 1)) for n in range(300))
    )


def simulate_capture(work):
    """As a graph does, a replay leaves no Python behind: it only fills the same tensors again."""
    results = work()
    return lambda: [ours.copy_(new) for ours, new in zip(results, work(), strict=True)], results


def use_graph(monkeypatch, simulate_capture):
    monkeypatch.setattr(
        "gptlab.backends.selection.is_eligible", lambda name, *_: name == "cuda_graph"
    )
    monkeypatch.setattr("gptlab.backends.cuda_graph.capture_graph", simulate_capture)


def test_an_optimizer_that_drops_its_gradients_learns_under_a_graph(gptlab, monkeypatch, tmp_path):
    (tmp_path / "dropping.py").write_text(
        "import torch\n"
        "class Adam(torch.optim.Adam):\n"
        "    def step(self, closure):\n"
        "        super().step(closure)\n"
        "        self.zero_grad(set_to_none=True)\n"
    )
    (tmp_path / "conf/optim").mkdir(parents=True)
    (tmp_path / "conf/optim/own.yaml").write_text("_target_: dropping.Adam")
    base = [*TINY, "-cd", "conf", "optim=own", "trainer.accelerator=cpu"]
    gptlab("train", *base, "out=eager")
    use_graph(monkeypatch, simulate_capture)
    gptlab("train", *base, "out=replayed")
    assert read_result("replayed")["declined"] == {}
    assert read_result("replayed")["val_loss"] == pytest.approx(
        read_result("eager")["val_loss"], abs=1e-5
    )


def fail_capture(work):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("faulty", "reason"),
    [
        (fail_capture, "not permitted"),
        (lambda work: (lambda: None, work()), "differ from the eager"),
    ],
)
def test_a_graph_that_fails_or_differs_is_given_up(gptlab, monkeypatch, faulty, reason):
    base = [*TINY, "trainer.accelerator=cpu", "model.dropout=0.1"]
    gptlab("train", *base, "out=eager")
    use_graph(monkeypatch, faulty)
    assert "going on without cuda_graph" in gptlab("train", *base, "out=run").out
    assert reason in read_result("run")["declined"]["cuda_graph"]
    assert read_result("run")["val_loss"] == read_result("eager")["val_loss"]


@pytest.mark.parametrize("data", [TINY, LINES], ids=["text", "lines"])
def test_a_replayed_step_is_the_ordinary_step(gptlab, monkeypatch, data):
    base = [*data, "trainer.accelerator=cpu", "trainer.precision=64-true"]
    gptlab("train", *base, "out=eager")
    recorded = []
    use_graph(monkeypatch, lambda work: recorded.append(1) or simulate_capture(work))
    gptlab("train", *base, "out=replayed")
    assert (recorded, read_result("replayed")["declined"]) == ([1], {})
    assert read_result("replayed")["val_loss"] == pytest.approx(
        read_result("eager")["val_loss"], abs=1e-9
    )
    for ours, theirs in zip(
        read_table("replayed/metrics.csv"), read_table("eager/metrics.csv"), strict=True
    ):
        for column in ("train_loss", "grad_norm"):
            assert float(ours[column]) == pytest.approx(float(theirs[column]))


@pytest.mark.parametrize("name", list_options("model"))
def test_no_built_in_model_reads_a_value_on_the_host(name):
    """A graph could not record that. Tensors on the meta device have no values to read."""
    config = compose_config(f"model={name}")
    with torch.device("meta"):
        model = construct_model(config.model, 100, 8)
        batch = Batch(*torch.zeros(2, 4, 8, dtype=torch.long))
    backend = CudaGraphBackend(EagerBackend.from_config(model, config), nullcontext, [])
    gradients = backend.run_eagerly(batch)[2:]
    assert [g.shape for g in gradients] == [weight.shape for weight in model.parameters()]


def test_compile_false_captures_no_graph(gptlab, monkeypatch):
    use_graph(monkeypatch, fail_capture)
    gptlab("train", *TINY, "trainer.accelerator=cpu", "compile=false", "out=run")
    assert read_result("run")["declined"] == {}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (TINY, True),
        (LINES, True),
        ([*TINY, "compile=true"], True),
        ([*TINY, "trainer.accelerator=cpu"], False),
        ([*TINY, "trainer.devices=2"], False),
        ([*TINY, "trainer.accumulate_grad_batches=2"], False),
        ([*TINY, "trainer.precision=16-mixed"], False),
        ([*TINY, "model.activation={_target_:torch.nn.SiLU}"], True),
        ([*TINY, "model.n_embd=512", "data.block_size=1024", "data.batch_size=256"], False),
        ([*LINES, "data.block_size=4"], False),
    ],
)
def test_only_short_steps_of_one_shape_are_recorded(overrides, expected):
    one_gpu = ["trainer.accelerator=cuda", "trainer.devices=1", "trainer.num_nodes=1"]
    job = plan_job(compose_config(*one_gpu, *overrides), "")
    model = construct_model(job.config.model, 100, job.config.data.block_size)
    flops = 6 * count_dense(model, 100) * job.step_tokens
    assert is_eligible("cuda_graph", job.config, job.dataset.longest, flops) is expected
