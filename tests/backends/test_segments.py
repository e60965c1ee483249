"""Cutting a traced step at its matrix products."""

import torch
from configs import VOCAB, make_random_tokens, make_small_config
from torch.fx.experimental.proxy_tensor import make_fx

from gptlab.backends.cpu_trace.inductor import REWRITES
from gptlab.backends.cpu_trace.segments import compile_segments
from gptlab.backends.replay import make_functional_step
from gptlab.models.build import build_model
from gptlab.models.checks import copy_randomised
from gptlab.training.loss import LossFunction


def test_a_deeper_model_has_no_more_to_compile(monkeypatch):
    compiled = []
    monkeypatch.setattr("torch._inductor.compile", lambda graph, _: compiled.append(graph) or graph)

    def count(layers):
        model = copy_randomised(build_model(make_small_config("gpt", n_layer=layers), VOCAB, 8))
        step, state = make_functional_step(LossFunction(), model)
        tensors = [*state, *make_random_tokens(4, 8).chunk(2)]
        compiled.clear()
        cut = compile_segments(make_fx(step, REWRITES, "fake")(*tensors), has_custom_code=False)
        torch.testing.assert_close(cut(*tensors), step(*tensors))
        return len(compiled)

    assert 0 < count(3) == count(5)
