import copy

import pytest
import torch
from configs import GPT_SWITCHES, make_random_model, make_random_tokens

from gptlab.backends.kernels import use_custom_gradients
from gptlab.data.batches import Batch
from gptlab.inference.scoring import compute_token_losses


@pytest.mark.parametrize("switches", [{}, *GPT_SWITCHES], ids=str)
def test_written_gradients_are_autograds(switches):
    plain, batch = (
        make_random_model("gpt", switches),
        Batch(make_random_tokens(), make_random_tokens(seed=1)),
    )
    quick = copy.deepcopy(plain)
    use_custom_gradients(quick)
    ours, theirs = (
        torch.autograd.grad(compute_token_losses(model, batch), list(model.parameters()))
        for model in (quick, plain)
    )
    torch.testing.assert_close(ours, theirs)
    assert quick.state_dict().keys() == plain.state_dict().keys()
