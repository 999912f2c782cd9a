"""One test for each private API that looks under vmap and grad."""

import torch
from torch.func import grad, vmap

from functional_rl._base import torch_transforms as transforms
from functional_rl._base.tracer.recording import trace

X = torch.arange(24.0).view(2, 3, 4)


def test_the_running_transforms_are_listed_from_the_outside_in():
    seen = []

    def look(x):
        seen.append((transforms.active_transforms(), list(transforms.vmap_sizes().values())))
        with transforms.outside_transforms():
            seen.append(transforms.active_transforms())
        return x.sum()

    vmap(grad(lambda x: vmap(look)(x).sum()))(X)
    assert seen == [(["Vmap", "Grad", "Vmap"], [2, 3]), []] and not transforms.in_forward_mode()
    with torch.autograd.forward_ad.dual_level():
        assert transforms.in_forward_mode()


def test_inside_transform_sees_vmap_grad_and_tracing():
    seen = []

    def look(x):
        seen.append(transforms.inside_transform())
        return x.sum()

    for transformed in (vmap(look), grad(look), lambda x: trace(look, [x]), look):
        transformed(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        look(torch.ones(2))
    with torch._subclasses.FakeTensorMode():
        look(torch.ones(2))
    assert seen == [True, True, True, False, True, True]


def test_needs_gradient_sees_through_vmap():
    seen = []
    look = vmap(lambda x: seen.append((x.requires_grad, transforms.needs_gradient(x))) or x)
    look(X)
    grad(lambda x: look(x).sum())(X)
    assert seen == [(False, False), (False, True)]


def test_unbatch_puts_the_outer_axis_first_and_rebatch_undoes_it():
    def there_and_back(x):
        with transforms.outside_transforms():
            plain, levels = transforms.unbatch(x)
            assert torch.equal(plain, X.permute(2, 1, 0))
            return transforms.rebatch(plain, levels)

    assert torch.equal(vmap(vmap(there_and_back, 1), 2)(X), X.permute(2, 1, 0))


def test_a_subtrace_keeps_its_operators_out_of_the_running_trace():
    def outer(x):
        made = []
        inner = transforms.Subtrace(lambda subtrace: made.append(x.sin()))
        assert inner.node(made[0]).target is torch.ops.aten.sin.default and inner.node(X) is None
        return [x.cos()]

    assert "sin" not in str(trace(outer, [X]))


def test_swapping_tensors_reaches_functions_vmap_and_grad_inside_the_block_only():
    old, new = torch.ones(2), torch.full((2,), 3.0)
    with transforms.swapping_tensors(lambda x: new if x is old else x):
        results = old + 1, vmap(torch.neg)(old), grad(lambda x: x.square().sum())(old)
    assert [x[0].item() for x in (*results, vmap(torch.neg)(old))] == [4, -3, 6, -1]


def test_in_custom_function_tells_its_forward_from_no_grad():
    seen = []

    class Looking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: seen.append(transforms.in_custom_function()) or x + 1)

    Looking.apply(X)
    with torch.no_grad():
        assert seen == [True] and not transforms.in_custom_function()
