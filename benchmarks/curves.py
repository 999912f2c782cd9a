"""Learning curves on MuJoCo tasks: `run` remakes the files in results/, and `plot` the figures in docs/."""

import argparse
import csv
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

RESULTS, FIGURES = Path(__file__).with_name("results"), Path(__file__).parents[1] / "docs" / "figures"
SEEDS = 5
# SBX trains one seed after another, and takes a quarter of an hour for each of these.
_FEWER_SEEDS = {"sbx-HalfCheetah": 3}

_AUTHORS = "--hidden 400 300 --lr 1e-3 --batch-size 100"
# The authors' noise is in raw action units, and this task's actions reach 3.
_THIRDS = "--exploration-noise 0.0333333 --target-noise 0.0666667 --target-noise-clip 0.166667"
_SAMPLES = "--env InvertedDoublePendulum-v5 --hidden 64 64 --batch-size 128 --warmup 1000 --eval-every 1000"
RUNS = {
    "td3-InvertedPendulum": f"td3 --env InvertedPendulum-v5 --steps 30000 --warmup 1000 {_AUTHORS} {_THIRDS}",
    "td3-HalfCheetah": f"td3 --env HalfCheetah-v5 --steps 100000 --warmup 10000 {_AUTHORS}",
    "sac-InvertedDoublePendulum": f"sac {_SAMPLES} --steps 40000",
    "droq-InvertedDoublePendulum": f"droq {_SAMPLES} --steps 12000",
}
RUNS |= {f"sbx-{name[4:]}": arguments for name, arguments in RUNS.items() if name.startswith("td3")}


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file))


def run(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if name.startswith("sbx"):
            seeds = range(_FEWER_SEEDS.get(name, SEEDS))
            commands = [f"benchmarks.peer_run sbx {RUNS[name]} --seed {s} --out {s}.csv" for s in seeds]
        else:
            commands = [f"functional_rl train {RUNS[name]} --seeds {SEEDS} --checkpoint-every 0 --out ."]
        for *words, out in map(str.split, commands):
            subprocess.run([sys.executable, "-m", *words, Path(folder) / out], check=True)
        keep(name, [path for path in sorted(Path(folder).glob("*.csv")) if path.name != "metrics.csv"])


def keep(name: str, logs: list[Path]) -> None:
    lines = [f"{x['seed']},{x['step']},{float(x['return']):.1f}\n" for log in logs for x in read_rows(log)]
    (RESULTS / f"{name}.csv").write_text("seed,step,return\n" + "".join(lines))


def band(axes: Axes, label: str, steps: list[int], mean: np.ndarray, std: np.ndarray, color: str) -> None:
    axes.plot(np.array(steps) / 1000, mean, label=label, color=color)
    axes.fill_between(np.array(steps) / 1000, mean - std, mean + std, alpha=0.15, color=color, linewidth=0)
    print(f"{axes.get_title()}, {label}, at {steps[-1]}: {mean[-1]:.0f} ± {std[-1]:.0f}")


def draw(axes: Axes, label: str, name: str, color: str) -> int:
    by_step = defaultdict(list)
    for row in read_rows(RESULTS / f"{name}.csv"):
        by_step[int(row["step"])].append(float(row["return"]))
    returns = np.array(list(by_step.values()))
    band(axes, label, list(by_step), returns.mean(1), returns.std(1), color)
    axes.set(xlabel="environment steps (thousands)", ylabel="return, mean ± deviation over seeds")
    return max(by_step)


def plot(authors: Path) -> None:
    figure = Figure((10, 3.8), layout="constrained")
    for axes, task in zip(figure.subplots(1, 2), ("InvertedPendulum", "HalfCheetah"), strict=True):
        axes.set_title(f"TD3 on {task}")
        last = draw(axes, "functional_rl, -v5", f"td3-{task}", "C0")
        draw(axes, "SBX, -v5", f"sbx-{task}", "C1")
        theirs = [x for x in read_rows(authors) if x["env"] == f"{task}-v1" and int(x["step"]) <= last]
        mean, std = (np.array([float(x[column]) for x in theirs]) for column in ("mean", "std"))
        band(axes, "the authors, -v1", [int(x["step"]) for x in theirs], mean, std, "0.4")
        axes.legend(loc="lower right")
    figure.savefig(FIGURES / "td3.png", dpi=90)
    figure = Figure((5.5, 3.8), layout="constrained")
    axes = figure.subplots(subplot_kw={"title": "InvertedDoublePendulum-v5"})
    draw(axes, "DroQ, 20 updates a step", "droq-InvertedDoublePendulum", "C0")
    draw(axes, "SAC, 1 update a step", "sac-InvertedDoublePendulum", "C2")
    axes.legend(loc="lower right")
    figure.savefig(FIGURES / "droq.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run").add_argument("names", nargs="+", choices=RUNS)
    commands.add_parser("plot").add_argument(
        "authors", type=Path, help="env,step,mean,std of the learning_curves in sfujim/TD3"
    )
    args = parser.parse_args()
    if args.command == "plot":
        return plot(args.authors)
    for name in args.names:
        run(name)


if __name__ == "__main__":
    main()
