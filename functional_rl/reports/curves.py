"""A report's learning curves as an image."""

import io
import math
import textwrap
from typing import Any

from functional_rl.reports.comparison import Report
from functional_rl.reports.estimates import Estimate

_PANELS_ACROSS, _LONGEST_LINE = 3, 70
_DASHES = ("-", "--", ":", "-.")
# Labels are the user's text, never mathematics. The salt makes an SVG repeat byte for byte.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "functional-rl"}


def draw_curves(report: Report, kind: str) -> bytes:
    """One panel per task and one line per label, as a `png` or `svg` file's content."""
    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    panels = {task: own for task, own in report.estimates.items() if any(x.steps for x in own.values())}
    labels = list(dict.fromkeys(label for own in panels.values() for label in own))
    across = 2 if len(panels) == 4 else min(len(panels), _PANELS_ACROSS)
    down = math.ceil(len(panels) / across)
    with style.context(["default", _STYLE]):
        figure = Figure((max(6.4, 4.6 * across), 0.6 + 3.4 * down), layout="constrained")
        lines = {}
        for index, (task, estimates) in enumerate(panels.items()):
            axes = figure.add_subplot(down, across, index + 1)
            for label, estimate in estimates.items():
                lines[label] = _draw(axes, estimate, labels.index(label))
            axes.set(title=textwrap.fill(task, 45), xlabel="step", ylabel=f"IQM {report.measure}")
            axes.set_xlim(left=0)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
        names = [textwrap.fill(label, _LONGEST_LINE) for label in labels]
        widest = min(max(map(len, labels)), _LONGEST_LINE) + 10
        # Below the figure, which grows to hold it, so that a long legend never squeezes the panels.
        figure.legend(
            [lines[label] for label in labels],
            names,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            ncols=max(1, int(12 * figure.get_figwidth() / widest)),
            frameon=False,
            title="Bands are 95% bootstrap intervals over runs",
            title_fontsize="small",
        )
        figure.savefig(
            file := io.BytesIO(), format=kind, dpi=150, bbox_inches="tight", metadata={"Date": None}
        )
    return file.getvalue()


def _draw(axes: Any, estimate: Estimate, index: int) -> Any:
    (iqm, low, high), colour = estimate.curve, f"C{index % 10}"
    single = len(estimate.steps) == 1
    if single:
        axes.vlines(estimate.steps, low, high, color=colour, alpha=0.3, linewidth=6)
    else:
        axes.fill_between(estimate.steps, low, high, color=colour, alpha=0.18, linewidth=0)
    dashes = _DASHES[index // 10 % len(_DASHES)]
    return axes.plot(estimate.steps, iqm, color=colour, linestyle=dashes, marker="o" if single else "")[0]
