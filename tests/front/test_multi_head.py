import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import random_gpt2, random_model
from torch.testing import assert_close

import headscope as hs
from headscope import MultiHeadAttention

small = st.integers(1, 5)


@st.composite
def cases(draw, square=False):
    n_heads, d_head = draw(small), draw(small)
    d_in = n_heads * d_head if square else draw(small)
    settings = {"causal": draw(st.booleans()), "bias": draw(st.booleans())}
    torch.manual_seed(draw(st.integers(0, 99)))
    module = MultiHeadAttention(d_in, n_heads * d_head, n_heads, **settings).double()
    return module, 3 * torch.randn(draw(small), draw(small), d_in).double()


def with_gradients(output, x, module):
    weights = torch.arange(output.numel()).view_as(output).sin()
    return output, *torch.autograd.grad((output * weights).sum(), [x, *module.parameters()])


def by_the_book(module, x):
    q, k, v = module.qkv(x).chunk(3, -1)
    outputs = []
    for own in torch.arange(module.d_out).split(module.d_head):
        scores = q[..., own] @ k[..., own].mT / module.d_head**0.5
        if module.causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        outputs.append(scores.softmax(-1) @ v[..., own])
    return module.out(torch.cat(outputs, -1))


@given(cases(), st.booleans())
def test_the_three_forms_agree_in_outputs_and_gradients(case, explicit):
    module, x = case[0], case[1].requires_grad_()
    expected = with_gradients(by_the_book(module, x), x, module)
    assert_close(with_gradients(module(x, explicit), x, module), expected)
    summed = module.writes(x, explicit).sum(-2) + (
        0 if module.out.bias is None else module.out.bias
    )
    assert_close(with_gradients(summed, x, module), expected)
    listed = module.split()
    output, at_x, *slopes = with_gradients(listed(x, explicit), x, listed)
    for parameter, slope in zip(listed.parameters(), slopes, strict=True):
        parameter.data = slope  # so that fusing puts the gradients in the fused order
    assert_close((output, at_x, *listed.fuse().parameters()), expected)


@given(cases())
def test_fusing_undoes_splitting(case):
    module, x = case
    back = module.split().fuse()
    assert_close(back.state_dict(), module.state_dict(), atol=0, rtol=0)
    assert torch.equal(back(x), module(x))
    assert_close(module(x[0]), module(x)[0])


@given(cases(square=True))
def test_it_converts_to_and_from_torch(case):
    module, x = case
    mask = torch.ones(x.shape[1], x.shape[1]).triu(1).bool() if module.causal else None
    theirs = module.to_torch()
    output, pattern = theirs(x, x, x, attn_mask=mask, average_attn_weights=False)
    assert_close((module(x), module.pattern(x)), (output, pattern))
    assert_close(MultiHeadAttention.from_torch(theirs, module.causal)(x), output)


def test_a_gpt2_layer():
    theirs, x = random_gpt2(scale_attn_by_inverse_layer_idx=True), []
    layer = theirs.transformer.h[1].attn
    with layer.register_forward_hook(lambda _, inputs, outputs: x.extend([inputs[0], outputs[0]])):
        theirs(torch.arange(7)[None])
    module, mask = MultiHeadAttention.from_gpt2(theirs, 1).cpu(), torch.ones(7, 7).triu(1).bool()
    assert_close(module.split()(x[0]), x[1])
    assert_close(module.to_torch()(x[0], x[0], x[0], attn_mask=mask)[0], x[1])


@pytest.mark.parametrize("n_heads", [1, 2, 3, 12])
def test_the_head_count_costs_no_parameters(n_heads):
    module = MultiHeadAttention(12, 12, n_heads=n_heads, bias=False)
    for form in (module, module.split()):
        assert sum(parameter.numel() for parameter in form.parameters()) == 4 * 12**2


@pytest.mark.parametrize("explicit", [False, True])
def test_dropout_acts_in_training_alone(explicit):
    torch.manual_seed(0)
    module, x = MultiHeadAttention(3, 18, n_heads=2, dropout=0.5), torch.randn(5, 6, 3)
    assert module(x).shape == (5, 6, 18)
    for form in (module, module.split()):
        assert not torch.equal(form(x, explicit), form(x, explicit))
        assert_close(form.eval()(x, explicit), by_the_book(module, x))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: MultiHeadAttention(3, 18, n_heads=4), "18, which 4 heads do not divide"),
        (lambda: MultiHeadAttention(3, 18, n_heads=0), "n_heads"),
        (lambda: MultiHeadAttention(3, 4)(torch.ones(2, 5)), r"shape \(2, 5\)"),
        (lambda: MultiHeadAttention(3, 4).to_torch(), "one width"),
        (lambda: MultiHeadAttention.from_torch(torch.nn.MultiheadAttention(4, 2, kdim=3)), "kdim"),
        (lambda: MultiHeadAttention.from_gpt2(random_model("llama"), 0), "rotary"),
    ],
)
def test_clear_errors(attempt, message):
    with pytest.raises(hs.HeadscopeError, match=message):
        attempt()
