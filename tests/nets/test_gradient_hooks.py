"""Every way of changing a backward pass gives the module's own gradient, or is refused by name."""

import gymnasium
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import functional_rl as frl

X = torch.tensor([[2.0]])
pytestmark = pytest.mark.filterwarnings("ignore:.*(backward hook|requires_grad=True)")


class Calling(nn.Linear):
    def __init__(self, call):
        super().__init__(1, 1)
        self.call = call

    def forward(self, x):
        return self.call(self, x)


def after_a_layer(call):
    return lambda: nn.Sequential(nn.Linear(1, 1), Calling(call))


def hooked(register):
    def make():
        module = nn.Sequential(nn.Linear(1, 1), nn.Tanh())
        register(module)
        return module

    return make


def halve(gradient):
    return gradient / 2


def on_an_activation(register):
    def call(layer, x):
        if x.requires_grad:
            register(x)
        return nn.Linear.forward(layer, x)

    return after_a_layer(call)


class OldHalve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class NewHalve(OldHalve):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: None)


def checkpointed(reentrant):
    return after_a_layer(lambda layer, x: checkpoint(nn.Linear.forward, layer, x, use_reentrant=reentrant))


MODULES = {
    "register_full_backward_hook": hooked(
        lambda m: m[1].register_full_backward_hook(lambda _, g, __: (g[0] / 2,))
    ),
    "register_full_backward_pre_hook": hooked(
        lambda m: m.register_full_backward_pre_hook(lambda _, g: (g[0] / 2,))
    ),
    "register_backward_hook": hooked(lambda m: m[1].register_backward_hook(lambda _, g, __: (g[0] / 2,))),
    "register_hook put on 0.weight": hooked(lambda m: m[0].weight.register_hook(halve)),
    "register_post_accumulate_grad_hook": hooked(
        lambda m: m[0].bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad / 2))
    ),
    "register_hook": on_an_activation(lambda x: x.register_hook(halve)),
    "grad_fn": on_an_activation(lambda x: x.grad_fn.register_prehook(lambda g: (g[0] / 2,))),
    "needs a setup_context": after_a_layer(lambda layer, x: OldHalve.apply(x) * layer.weight + layer.bias),
    "never refused": after_a_layer(lambda layer, x: NewHalve.apply(x) * layer.weight + layer.bias),
    "checkpointing": checkpointed(False),
    "activation checkpointing": checkpointed(True),
}


def by_func(loss, params):
    return torch.func.grad(loss)(params)


def by_autograd(loss, params):
    params = {name: x.clone().requires_grad_() for name, x in params.items()}
    loss(params).backward()
    return {name: x.grad for name, x in params.items()}


def in_a_compiled_population(loss, params):
    return frl.tree.take(frl.jit(torch.vmap(torch.func.grad(loss)))(frl.tree.stack([params] * 2)), 1)


@pytest.mark.parametrize("differentiate", [by_func, by_autograd, in_a_compiled_population])
@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize("name", MODULES)
def test_it_is_honoured_or_refused_by_name(name, sequential, differentiate):
    nets, alone = frl.ensemble(MODULES[name], 2, sequential=sequential), MODULES[name]()
    variables = nets.init(frl.key(0))
    alone.load_state_dict(frl.tree.take(variables.params, 1))
    alone(X).sum().backward()
    try:
        found = differentiate(lambda p: nets.apply(variables._replace(params=p), X).sum(), variables.params)
    except frl.InputError as error:
        assert name in str(error)
    else:
        assert_close(frl.tree.take(found, 1), {key: p.grad for key, p in alone.named_parameters()})


def slopes(nets):
    variables = nets.init(frl.key(0))
    return by_func(lambda p: nets.apply(variables._replace(params=p), X).sum(), variables.params)


@pytest.mark.parametrize(
    "name", ["register_full_backward_hook", "register_hook put on 0.weight", "checkpointing"]
)
def test_a_pass_without_a_gradient_is_not_refused(name):
    modules = [MODULES[name](), MODULES[name]()]
    nets = frl.ensemble(modules, sequential=name == "checkpointing")
    assert_close(nets.apply(nets.init(frl.key(0)), X), torch.stack([m(X) for m in modules]).detach())


def test_a_hook_on_every_module_is_refused():
    nets = frl.ensemble(hooked(lambda module: None), 2)
    with (
        nn.modules.module.register_module_full_backward_hook(lambda *args: None),
        pytest.raises(frl.InputError, match="register_module_full_backward_hook"),
    ):
        slopes(nets)


def test_a_hook_on_any_of_several_trained_modules_is_refused():
    with pytest.raises(frl.InputError, match="register_hook put on"):
        slopes(frl.ensemble([hooked(lambda module: None)(), MODULES["register_hook put on 0.weight"]()]))


def test_checkpointing_a_whole_network_is_sound():
    nets = frl.ensemble(hooked(lambda module: None), 2, sequential=True)

    def loss(params):
        return checkpoint(nets.apply, frl.Variables(params, {}), X, use_reentrant=False).sum()

    assert_close(by_autograd(loss, nets.init(frl.key(0)).params), slopes(nets))


def test_sequential_is_not_advised_where_there_is_no_vmap():
    def fail(layer, x):
        raise RuntimeError("a fault that mentions vmap")

    with pytest.raises(RuntimeError, match="a fault"):
        slopes(frl.ensemble(after_a_layer(fail), 2, sequential=True))


def test_a_transformer_takes_a_padding_mask_from_its_input():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(
                nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 1
            )

        def forward(self, x):
            return self.encoder(x, src_key_padding_mask=x[..., 0] == 0)

    modules, x = [Masked(), Masked()], torch.tensor([[[1.0, 2, 3, 5], [4, 3, 2, 0], [0, 0, 1, 0]]])
    nets = frl.ensemble(modules)
    assert_close(frl.jit(nets.apply)(nets.init(frl.key(0)), x), torch.stack([m(x) for m in modules]).detach())


def test_bootstrapped_dqn_takes_a_sequential_ensemble_of_layers_that_vmap_cannot_batch():
    class Window(nn.LSTM):
        def __init__(self):
            super().__init__(2, 3, batch_first=True)

        def forward(self, x):
            return super().forward(x)[0][:, -1]

    space, critic = gymnasium.spaces.Box(-1, 1, (4, 2)), frl.ensemble(Window, 2, sequential=True)
    agent = frl.agents.bootstrapped_dqn(space, gymnasium.spaces.Discrete(3), critic=critic)
    state, obs = agent.init(frl.key(0)), frl.random.normal(frl.key(1), (1, 8, 4, 2))
    batch = frl.Transition(
        obs, torch.arange(8)[None] % 3, torch.ones(1, 8), torch.ones(1, 8, dtype=torch.bool), obs
    )
    before, after = state.variables["critic"], agent.train_step(state, batch).variables["critic"]
    assert_close(after.buffers, before.buffers)
    assert after.buffers and all(
        frl.tree.leaves(frl.tree.map(lambda a, b: (a != b).any(), after.params, before.params))
    )
