"""Optuna suggests a batch of trials, and one population trains them all in one update. It needs `optuna`."""

import tempfile

import optuna

import functional_rl as frl

# Far too short to learn. In earnest, raise `steps` to 20,000 and leave `jit` on.
RUN = {"steps": 40, "warmup": 20, "batch_size": 16, "eval_episodes": 1, "jit": False, "quiet": True}
ROUNDS, TRIALS, SEEDS = 2, 4, 2


def suggested(trial):
    return {
        "lr": trial.suggest_float("lr", 1e-4, 1e-2, log=True),
        "tau": trial.suggest_float("tau", 1e-3, 0.05),
    }


study = optuna.create_study(
    direction="maximize", sampler=optuna.samplers.TPESampler(seed=0, constant_liar=True)
)
for _ in range(ROUNDS):
    trials = [study.ask() for _ in range(TRIALS)]
    with tempfile.TemporaryDirectory() as out:
        result = frl.train(
            frl.Recipe("td3", {"hidden": [64, 64]}),
            "Pendulum-v1",
            out=out,
            settings=[suggested(trial) for trial in trials],
            seeds=SEEDS,
            common_episodes=True,
            **RUN,
        )
    # The seed varies fastest.
    for trial, value in zip(trials, result.returns.reshape(TRIALS, SEEDS).mean(1), strict=True):
        study.tell(trial, value)

assert len(study.trials) == ROUNDS * TRIALS
print("best:", study.best_params)
