"""Draws docs/figures/speed.png from the ratios in recorded.json."""

import json

from matplotlib.figure import Figure

from benchmarks.__main__ import RECORDED
from benchmarks.curves import FIGURES

BARS = {
    "SBX": {
        "TD3, 32 seeds": "small TD3, P=32",
        "SAC, 16 seeds": "sac, P=16",
        "DroQ, 16 seeds": "droq, P=16",
        "TQC, 16 seeds": "tqc, P=16",
        "TD3, 1 seed": "small TD3, P=1",
        "TD3 at 256x256, 8 seeds": "paper TD3, P=8",
        "16 whole TD3 runs": "16 TD3 runs",
    },
    "SB3": {
        "TD3, 32 seeds": "small TD3, P=32",
        "TD3 at 256x256, 8 seeds": "paper TD3, P=8",
        "16 whole TD3 runs": "16 TD3 runs",
        "16 whole PPO runs": "16 PPO runs",
    },
}
_TITLES = {"SBX": "Times faster than SBX (JAX)", "SB3": "Times faster than Stable-Baselines3"}


def main() -> None:
    recorded, figure = json.loads(RECORDED.read_text()), Figure((10, 3), layout="constrained")
    for axes, (peer, bars) in zip(figure.subplots(1, 2), BARS.items(), strict=True):
        ratios = [recorded[f"{name}: x {peer}"] for name in bars.values()]
        colors = ["C1" if "whole" in label else "C0" for label in bars]
        axes.bar_label(axes.barh(list(bars), ratios, color=colors), fmt="%.1fx", padding=3)
        axes.axvline(1, color="0.2", linewidth=1)
        axes.set(title=_TITLES[peer], xlim=(0, 1.15 * max(ratios)), ylim=(len(bars) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Blue: updates. Orange: whole runs, with compiling. 64x64 unless stated.", size="medium")
    figure.savefig(FIGURES / "speed.png", dpi=90)


if __name__ == "__main__":
    main()
