"""The evolution strategy, against evosax's stored steps and ranks worked out on paper."""

import json

import pytest
import torch

import functional_rl as frl
from benchmarks.contenders import open_es_run
from functional_rl import optim, tree
from tests.evolution.evosax_steps import LR, NAN, OPTIMIZERS, SCORES, SIGMA, START, STORED

KEY, INF = frl.key(0), float("inf")


def flat(mean):
    return torch.cat([x.flatten() for x in tree.leaves(mean)])


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def generation(strategy, state):
    candidates = strategy.ask(state)
    scores = -candidates["weight"].square().sum((1, 2)) - candidates["bias"].square()
    return strategy.tell(state, scores)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_three_steps_are_evosaxs_with_ties_and_nan(name):
    strategy = frl.OpenES(6, OPTIMIZERS[name])
    state = strategy.init(KEY, START, sigma=SIGMA, lr=LR)
    for scores, expected in zip(SCORES, json.loads(STORED.read_text())[name], strict=True):
        state = strategy.tell(state, scores)
        torch.testing.assert_close(flat(state.mean), torch.tensor(expected), rtol=0, atol=2e-6)


def test_a_compiled_scan_takes_evosaxs_steps():
    strategy = frl.OpenES(6)

    def body(state, scores):
        state = strategy.tell(state, scores)
        return state, flat(state.mean)

    def search(key, sigma):
        return frl.scan(body, strategy.init(key, START, sigma=sigma, lr=LR), SCORES)[1]

    expected = torch.tensor(json.loads(STORED.read_text())["adam"])
    torch.testing.assert_close(frl.jit(search)(KEY, torch.tensor(SIGMA)), expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("scores", "ranks"),
    [
        # Ranked apart, the two signs would cancel.
        ([10.0, 30.0, 1.0, 2.0], [2, 3, 0, 1]),
        ([5, 5, 5, 1], [2, 2, 2, 0]),
        ([True, False, False, False], [3, 1, 1, 1]),
        ([NAN, INF, -INF, 0.0], [0, 3, 1, 2]),
        ([NAN, NAN, -INF, -INF], [0.5, 0.5, 2.5, 2.5]),
        (torch.tensor([1, 1, 1 + 1e-12, 1], dtype=torch.float64), [1, 1, 3, 1]),
    ],
)
def test_the_step_weighs_each_candidate_by_its_rank(scores, ranks):
    strategy = frl.OpenES(4, optim.sgd())
    state = strategy.init(KEY, torch.zeros(3, dtype=torch.float64), sigma=0.5, lr=1.0)
    weights = torch.tensor(ranks, dtype=torch.float64) / 3 - 0.5
    expected = weights @ strategy.ask(state) / (4 * 0.5**2)
    torch.testing.assert_close(strategy.tell(state, torch.as_tensor(scores)).mean, expected)


@pytest.mark.parametrize("score", [500.0, NAN])
def test_equal_scores_leave_the_mean_where_it_was(score):
    strategy = frl.OpenES(6)
    state = strategy.init(KEY, START, sigma=SIGMA, lr=LR)
    assert_identical(strategy.tell(state, torch.full((6,), score)).mean, START)


def test_candidates_are_mirrored_pairs_of_fresh_normal_noise():
    strategy = frl.OpenES(4000)
    state = strategy.init(KEY, {"a": torch.tensor(1.0), "b": torch.tensor(1.0)}, sigma=0.5, lr=0.0)
    later = strategy.tell(state, torch.zeros(4000))
    noise = (torch.stack(tree.leaves([strategy.ask(state), strategy.ask(later)])) - 1) / 0.5
    torch.testing.assert_close(noise[:, :2000], -noise[:, 2000:])
    torch.testing.assert_close(noise.cov(), torch.eye(4), rtol=0, atol=0.1)


def test_mapped_searches_are_those_made_alone():
    strategy = frl.OpenES(6, optim.clipped(optim.scheduled(optim.radam(), lambda n: 1 / (n + 1)), 1.0))

    def search(key, sigma):
        return generation(strategy, strategy.init(key, START, sigma=sigma, lr=LR))

    keys, sigmas = frl.split(KEY), torch.tensor([0.1, 0.2])
    together = tree.vmap(search)(keys, sigmas)
    torch.testing.assert_close(together, tree.stack([search(*x) for x in zip(keys, sigmas, strict=True)]))
    with pytest.raises(frl.InputError, match="several searches"):
        strategy.ask(together)


def test_a_saved_search_resumes_bit_for_bit(tmp_path):
    strategy, start = frl.OpenES(6), tree.map(torch.clone, START)
    advance = frl.jit(
        lambda state: frl.scan(lambda state, _: (generation(strategy, state), None), state, length=20)[0],
        donate=True,
    )
    halfway = advance(strategy.init(KEY, start, sigma=SIGMA, lr=0.2))
    frl.checkpoint.save(tmp_path / "search", halfway)
    whole = advance(halfway)
    like = strategy.init(frl.key(1), start, sigma=1.0, lr=1.0)
    assert_identical(advance(frl.checkpoint.load(tmp_path / "search", like)), whole)
    assert whole.generation == 40 and flat(whole.mean).norm() < 1
    assert_identical(start, START)


def test_a_modules_weights_grow_no_graph():
    state = frl.OpenES(2).init(KEY, torch.nn.Parameter(torch.zeros(2)), sigma=1, lr=1)
    assert not state.mean.requires_grad


def started(key=KEY, mean=START, sigma=0.1, lr=0.1):
    return frl.OpenES(4).init(key, mean, sigma=sigma, lr=lr)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: frl.OpenES(5), "must be even"),
        (lambda: frl.OpenES(0), "at least 2"),
        (lambda: frl.OpenES(4, optim.adam), "such as frl.optim.adam"),
        (lambda: started(key=0), "expected a key"),
        (lambda: started(key=frl.split(KEY)), "one key"),
        (lambda: started(mean={}), "no tensor"),
        (lambda: started(mean={"count": torch.tensor(1)}), "count of the mean is torch.int64"),
        (lambda: started(mean=1.0), "the mean is a float"),
        (lambda: started(mean=torch.tensor(NAN)), "not finite"),
        (lambda: started(mean=torch.zeros(1, device="meta")), "is on meta"),
        (lambda: started(sigma=0), "sigma must be"),
        (lambda: started(sigma=torch.ones(4)), "sigma must be one number"),
        (lambda: started(lr=torch.tensor(-1.0)), "lr must be"),
        (lambda: frl.OpenES(4).ask(START), "the state from OpenES.init"),
        (lambda: frl.OpenES(4).tell(started(), torch.zeros(4, 3)), r"\[4\]; got \[4, 3\]"),
        (lambda: frl.OpenES(4).tell(started(), [0, 1, 2, 3]), "got a list"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(frl.InputError, match=message):
        call()


@pytest.mark.slow
def test_an_evolved_policy_solves_cartpole():
    search = open_es_run.Search(members=100, episodes=4, width=64)
    advance, unseen, first, returns = frl.jit(search.generation), frl.split(frl.key(99), 100), [], []
    score = frl.jit(lambda mean: search.score(mean, unseen))
    for seed in range(10):
        state = search.init(frl.key(seed))
        first.append(score(state.mean).item())
        for _ in range(80):
            state, _ = advance(state, frl.key(seed))
        returns.append(score(state.mean).item())
    print("the means' own returns:", first, "at first, and then", returns)
    # Gymnasium calls 475 solved.
    assert max(first) < 475 and sum(x >= 475 for x in returns) >= 9
