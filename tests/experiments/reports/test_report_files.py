"""A report replaces its own files, and no others."""

import io
import xml.etree.ElementTree as ElementTree

import pytest
from matplotlib.figure import Figure
from PIL import Image

import functional_rl as frl
from functional_rl import cli
from tests.experiments.reports.test_reports import write


@pytest.fixture
def run(tmp_path):
    return write(tmp_path / "run", [1])


@pytest.mark.parametrize("suffix", ["png", "SVG", "pdf"])
def test_only_a_plot_that_is_as_a_report_left_it_is_replaced(run, suffix):
    path = run / f"figure.{suffix}"
    frl.report(run, plot=path, quiet=True)
    own = path.read_bytes()
    Figure((1, 1)).savefig(drawn := io.BytesIO(), format=suffix.lower())
    for other in (b"", drawn.getvalue(), own + b"a page more", own[:20] + b"edited" + own[26:]):
        path.write_bytes(other)
        for kind in ("plot", "profile"):
            with pytest.raises(frl.InputError, match="is not a report's plot"):
                frl.report(run, quiet=True, **{kind: path})
        assert path.read_bytes() == other
    path.write_bytes(own)
    frl.report(run, plot=path, names=["renamed"], quiet=True)
    assert path.read_bytes() != own
    if suffix == "png":
        Image.open(path).verify()  # It checks every chunk.
    elif suffix == "SVG":
        ElementTree.parse(path)
    else:
        assert own[int(own.split()[-2]) :].startswith(b"xref")


def test_the_default_plot_steps_around_another_picture(run, capsys):
    (run / "report.png").write_bytes(b"mine")
    assert [cli.main(["report", str(run)]) for _ in range(2)] == [0, 0]
    assert {path.name for path in run.glob("*.png")} == {"report.png", "report-2.png"}
    assert (run / "report.png").read_bytes() == b"mine" and "report-2.png" in capsys.readouterr().out


def test_the_curves_and_the_profiles_cannot_share_a_file(run):
    with pytest.raises(frl.InputError, match="a file of its own"):
        frl.report(run, plot=run / "a.png", profile=run / "../run/a.png")
