"""Calls in forked processes."""

import os
from functools import partial

import pytest

from gptlab import isolation
from gptlab.errors import GptlabError


def test_results_keep_their_order_and_side_effects_are_discarded():
    calls = []
    functions = [lambda n=n: calls.append(n) or list(calls) for n in range(5)]
    assert isolation.call_in_forks(functions, width=2) == [[n] for n in range(5)]
    assert not calls


def test_a_crash_is_an_error_with_its_exit_code():
    with pytest.raises(GptlabError, match="exit code 7"):
        isolation.call_in_fork(partial(os._exit, 7))


@pytest.mark.slow
def test_a_fresh_process_forks_where_this_one_cannot_run_autograd(monkeypatch):
    monkeypatch.setattr(isolation, "_can_run_backward", lambda: False)
    assert isolation.call_with_autograd([os.getppid]) != [os.getpid()]
