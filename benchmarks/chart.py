"""Draws docs/figures/speed.png from the ratios in recorded.json."""

import json

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.__main__ import RECORDED
from benchmarks.curves import FIGURES

# For each panel, each bar's label and the name of its ratio.
BARS = {
    "Whole runs of 16 seeds": {
        "TD3, pure, after compiling": "16 pure TD3 runs, after compiling: x rejax",
        "TD3, pure": "16 pure TD3 runs: x rejax",
        "TD3, pure, against C++": "16 pure TD3 runs: x RLtools",
        "PPO, pure, after compiling": "16 pure PPO runs, after compiling: x rejax",
        "PPO, pure": "16 pure PPO runs: x rejax",
        "PPO, pure, against C++": "16 pure PPO runs: x RLtools",
        "TD3 on Gymnasium": "16 TD3 runs: x SBX",
        "PPO on Gymnasium": "16 PPO runs: x SB3",
        "recurrent PPO on Gymnasium": "16 recurrent PPO runs: x SB3",
    },
    "Updates alone": {
        "TD3, 32 seeds": "small TD3, P=32: x SBX",
        "SAC, 16 seeds": "sac, P=16: x SBX",
        "DroQ, 16 seeds": "droq, P=16: x SBX",
        "TQC, 16 seeds": "tqc, P=16: x SBX",
        "SimBa, 16 seeds": "simba, P=16: x SBX",
        "TD3 at 256x256, 8 seeds": "paper TD3, P=8: x SBX",
        "TD3, 1 seed": "small TD3, P=1: x SBX",
    },
}
_PEERS = {
    "rejax": ("C1", "rejax (JAX)"),
    "RLtools": ("C2", "RLtools (C++)"),
    "SBX": ("C0", "SBX (JAX)"),
    "SB3": ("0.55", "Stable-Baselines3 or sb3-contrib"),
}


def main() -> None:
    recorded, figure = json.loads(RECORDED.read_text()), Figure((10, 3.9), layout="constrained")
    for axes, (title, bars) in zip(figure.subplots(1, 2), BARS.items(), strict=True):
        ratios, colors = (
            [recorded[x] for x in bars.values()],
            [_PEERS[x.split()[-1]][0] for x in bars.values()],
        )
        axes.bar_label(axes.barh(list(bars), ratios, color=colors), fmt="%.1fx", padding=3)
        axes.axvline(1, color="0.2", linewidth=1)
        axes.set(title=title, xlim=(0, 1.15 * max(ratios)), ylim=(len(bars) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    peers = [Patch(color=color, label=f"times faster than {label}") for color, label in _PEERS.values()]
    figure.legend(handles=peers, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(FIGURES / "speed.png", dpi=90)


if __name__ == "__main__":
    main()
