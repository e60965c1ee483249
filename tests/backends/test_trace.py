"""Recording a step's calls, and replaying them on other numbers."""

import pickle
import random

import pytest
import torch

from gptlab.backends.cpu_trace.trace import BoundTrace, Recorder

MOVES = [
    lambda a, b: a @ b,
    lambda a, b: a.T + b,
    lambda a, b: (a * 2).add_(b),
    lambda a, b: torch.cat([a, b])[2:6].tanh(),
    lambda a, b: a.max(0).values * b,
    lambda a, b: torch.zeros(4, 4).index_add_(0, b[:, 0].argsort(), a),
    lambda a, b: a.double().sin().float(),
    lambda a, b: a.T,
]


def replay_of(step, example, inputs):
    trace = pickle.loads(pickle.dumps(Recorder().record(step, example)))
    return BoundTrace(trace, None, inputs)


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_replays_as_it_runs(seed):
    constant = torch.arange(16.0).view(4, 4) / 16

    def step(*inputs):
        draw, values = random.Random(seed), [*inputs, constant]
        for _ in range(30):
            values.append(draw.choice(MOVES)(*draw.choices(values[-5:] + values[:3], k=2)))
        return draw.sample(values, 4)

    torch.manual_seed(seed)
    example, inputs = ([torch.randn(4, 4), torch.randn(4, 4)] for _ in range(2))
    replay = replay_of(step, example, inputs)
    for _ in range(2):
        torch.testing.assert_close(replay(), step(*inputs), rtol=1e-4, atol=1e-4)
        inputs[0].normal_()


def test_a_long_chain_takes_no_more_memory_than_a_short_one():
    def memory(length):
        def step(x):
            for _ in range(length):
                x = x.sin()
            return [x]

        return sum(Recorder().record(step, [torch.ones(100)]).sizes)

    assert memory(50) == memory(4)


def test_the_first_calls_give_an_early_result():
    x = torch.ones(3)
    replay = replay_of(lambda x: [x.sum(), x.exp().sin()], [torch.zeros(3)], [x])
    assert replay.trace.count_calls_for(0) == 1 and replay(1)[0] == 3


def test_random_numbers_are_drawn_anew():
    replay = replay_of(lambda x: [x + torch.rand(3)], [torch.ones(3)], [torch.ones(3)])
    assert replay.trace.is_random and not torch.equal(replay()[0].clone(), replay()[0])


def test_a_step_that_reads_a_number_is_refused():
    with pytest.raises(RuntimeError, match="depends on the result"):
        Recorder().record(lambda x: [x * x.sum().item()], [torch.ones(3)])


def test_an_input_of_another_layout_is_refused():
    with pytest.raises(RuntimeError, match="not laid out"):
        replay_of(lambda x: [x + 1], [torch.ones(2, 2)], [torch.ones(2, 2).T])
