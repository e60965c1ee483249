"""Each report is refused with advice, and gives a verdict once the advice is followed."""

from pathlib import Path

import pytest
from analysis.synthetic_runs import BASE, LAYER, LOWER, RMS, make_arm, write_sweep

from gptlab import api
from gptlab.store.sweep import CompareRecord

# A mistake, the words of its advice, and the arguments that follow them.
ADVICE = [
    (".", "give the directories that hold", "grid"),
    ("grid --baseline=rms", "'model.norm=rmsnorm'", "grid --baseline=model.norm=rmsnorm"),
    ("grid --best-of=lr", "one of model.norm, optim.lr", "grid --best-of=optim.lr"),
    ("sizes --within=size", "model.n_layer", "sizes --within=model.n_layer"),
    ("grid --out=sizes", "choose a new directory", "grid --out=new"),
    ("grid --text=a.txt --wandb", "leave out --text", "grid"),
    ("compared grid", "report on it alone", "compared"),
]


@pytest.fixture
def directories(gptlab, no_drawing):
    for name, key in {"grid": "optim.lr", "sizes": "model.n_layer"}.items():
        pairs = (BASE, RMS), (LOWER, LAYER)
        arms = [make_arm(losses, norm | {key: value}) for losses, norm in pairs for value in (1, 2)]
        write_sweep(Path(name), *arms)
    plan = CompareRecord(margin=0.01, pairs="baseline", first_seed=1, axes=[], chosen={})
    write_sweep(Path("compared"), make_arm(BASE, RMS), make_arm(LOWER, LAYER), compare=plan)


@pytest.mark.parametrize(("mistake", "advice", "corrected"), ADVICE, ids=[row[0] for row in ADVICE])
def test_following_the_advice_gives_a_verdict(gptlab, directories, mistake, advice, corrected):
    assert advice in gptlab("report", *mistake.split(), status=2).err
    printed = " ".join(gptlab("report", *corrected.split()).out.split())
    assert "at 95%" in printed and "No verdict" not in printed


def test_best_of_takes_one_key(directories):
    with pytest.raises(api.GptlabError, match=r"choose one of model\.norm, optim\.lr"):
        api.read_verdict("grid", best_of=["optim.lr", "seed"])
    assert "optim.lr" in api.read_verdict("grid", best_of="optim.lr").arms
