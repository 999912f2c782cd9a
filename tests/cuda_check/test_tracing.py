"""The tracer on tensors that claim to be on a GPU. The other tests here trace on the CPU."""

import torch

import functional_rl as frl
from functional_rl._base.tracer.recording import trace
from functional_rl._base.tracer.shapes import Form
from tests.cuda_check import pretend_gpu


def test_quick_results_are_on_the_gpu_with_the_cpus_shapes(monkeypatch):
    def fn(x, key):
        rows = frl.random.integers(key, (5,), 0, 4)
        y = torch.vmap(torch.dot)(x, x.T.clone().t_()) * torch.tensor(2.0)
        written = x.index_put((rows,), x[rows] @ x.T @ x + frl.random.normal(key, (3,)))
        return y, written, torch.arange(3, device=x.device).unsqueeze_(0), x.softmax(1).argmax(0)

    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    examples, seen = (torch.ones(4, 3), frl.key(0)), []
    with pretend_gpu.installed():
        trace(
            lambda *x: seen.extend(fn(*x)), [Form.of(x)._replace(device=pretend_gpu.DEVICE) for x in examples]
        )
    assert [(x.shape, x.dtype, x.device) for x in seen] == [
        (x.shape, x.dtype, pretend_gpu.DEVICE) for x in fn(*examples)
    ]
