import math

import pytest
import torch
import torch.nn.functional as F
from configs import (
    BLOCK,
    VARIANTS,
    VOCAB,
    compose_config,
    list_options,
    make_random_model,
    make_random_tokens,
    make_small_config,
)

from gptlab.models.attention import Context, Heads, make_rotation_table
from gptlab.models.build import build_model, count_parameters
from gptlab.models.kv_cache import Cache
from gptlab.models.layers import ReLUSquared, rms_norm

every_variant = pytest.mark.parametrize(("name", "changes"), VARIANTS, ids=str)


@every_variant
def test_no_model_sees_the_future(name, changes):
    model, tokens = make_random_model(name, changes), make_random_tokens()
    before = model(tokens)
    for position in range(BLOCK):
        changed = tokens.clone()
        changed[:, position] = (changed[:, position] + 1) % VOCAB
        after = model(changed)
        assert after[:, :position].equal(before[:, :position])
        assert not after[:, position].allclose(before[:, position])


@every_variant
def test_gradients_agree_with_finite_differences(name, changes):
    model, tokens, targets = (
        make_random_model(name, changes),
        make_random_tokens(),
        make_random_tokens(seed=1),
    )

    def compute_loss():
        return F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())

    compute_loss().backward()
    for label, parameter in model.named_parameters():
        direction, start = torch.randn_like(parameter), parameter.data.clone()
        ends = []
        for sign in (1, -1):
            parameter.data = start + sign * 1e-6 * direction
            ends.append(compute_loss().item())
        parameter.data = start
        slope = (parameter.grad * direction).sum().item()
        assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-5, abs=1e-8), label


@pytest.mark.parametrize("rope", [False, True])
def test_attention_is_a_masked_softmax(rope):
    torch.manual_seed(0)
    layer, x = Heads(12, 3).double(), torch.randn(5, 12, dtype=torch.float64)

    def rotate_vector(vector, position):
        matrix = torch.eye(4, dtype=torch.float64)
        for i in range(2 if rope else 0):
            angle = position * 10_000 ** (-i / 2)
            matrix[i, i] = matrix[i + 2, i + 2] = math.cos(angle)
            matrix[i + 2, i], matrix[i, i + 2] = math.sin(angle), -math.sin(angle)
        return matrix @ vector

    q, k, v = (x @ layer.qkv.weight.T).split(12, dim=1)
    expected = torch.zeros_like(x)
    for head in (slice(0, 4), slice(4, 8), slice(8, 12)):
        for t in range(5):
            odds = [
                (rotate_vector(q[t, head], t) @ rotate_vector(k[s, head], s) / 2).exp()
                for s in range(t + 1)
            ]
            expected[t, head] = sum(odd * v[s, head] for s, odd in enumerate(odds)) / sum(odds)
    found = layer(x[None], Context(make_rotation_table(5, 4) if rope else None))[0]
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("ours", "written_out"),
    [
        (rms_norm, lambda x: x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()),
        (ReLUSquared(), lambda x: x.clamp(min=0) ** 2),
    ],
)
def test_layers_equal_their_formulas(ours, written_out):
    x = torch.randn(3, 4, 6, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(ours(x), written_out(x))
    assert torch.autograd.gradcheck(ours, x)


@every_variant
@pytest.mark.parametrize("prompt", [1, 3])
def test_cached_and_uncached_logits_agree(name, changes, prompt):
    model, tokens, cache = make_random_model(name, changes), make_random_tokens(), Cache(BLOCK)
    if not getattr(model, "takes_cache", False):
        torch.testing.assert_close(model(tokens[:, :prompt]), model(tokens)[:, :prompt])
        return
    pieces = []
    with torch.no_grad():
        for end in range(prompt, BLOCK + 1):
            pieces.append(model(tokens[:, :end], cache=cache))
            cache.length = end
        torch.testing.assert_close(torch.cat(pieces, 1), model(tokens))


@pytest.mark.parametrize(
    "changes", [changes for name, changes in VARIANTS if name == "gpt"], ids=str
)
def test_packed_lines_do_not_see_each_other(changes):
    model, tokens = make_random_model("gpt", changes), make_random_tokens(1, 12)
    lengths = [3, 1, 8]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    alone = torch.cat([model(line) for line in tokens.split(lengths, dim=1)], dim=1)
    torch.testing.assert_close(model(tokens, positions=positions), alone)


@pytest.mark.parametrize(
    "overrides",
    [[f"model={name}"] for name in list_options("model")] + [["model.tie_weights=true"]],
    ids=str,
)
def test_the_first_loss_is_near_that_of_guessing(overrides):
    model = build_model(compose_config(*overrides).model, 65, 64)
    tokens = torch.randint(65, (8, 65), generator=torch.Generator().manual_seed(0))
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    assert loss.item() == pytest.approx(math.log(65), abs=0.15)


def test_arms_with_one_seed_start_their_common_parameters_equal():
    def build_initial_weights(seed, **changes):
        return build_model(
            make_small_config("gpt", zero_init=False, **changes), VOCAB, BLOCK, seed
        ).state_dict()

    reference, other = (
        build_initial_weights(1),
        build_initial_weights(1, position="learned", n_layer=3, bias=True, ngram_rows=(9,)),
    )
    assert all(other[name].equal(weight) for name, weight in reference.items())
    assert not any(
        build_initial_weights(2)[name].equal(weight) for name, weight in reference.items()
    )


@pytest.mark.parametrize(
    ("recipe", "vocab", "params"), [("microgpt", 28, 3_648), ("nanogpt_cpu", 65, 804_096)]
)
def test_recipes_have_their_published_sizes(recipe, vocab, params):
    config = compose_config(f"recipe={recipe}")
    assert count_parameters(build_model(config.model, vocab, config.data.block_size)) == params


def test_swiglu_is_parameter_matched():
    reference, gated = (
        count_parameters(
            build_model(make_small_config("gpt", n_embd=48, activation=name), VOCAB, BLOCK)
        )
        for name in ("gelu", "swiglu")
    )
    assert gated == reference
