import csv
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from core.report.fake_runs import add_job, make_run, make_sweep, make_transcript, write_jsonl
from tenfold.report import write_report
from tenfold.report.curves import MAX_POINTS, aggregate_curve
from tenfold.report.runs import RunData

SCRIPT = '</pre><script>alert(1)</script><img src="x" onerror="alert(1)">'
FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)"]
MARKUP = r"[a](b)|*c* $\nope$ 5% x_y&z <i>"


class ParsedPage(HTMLParser):
    def __init__(self, path: Path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def read_figure_labels(path: Path) -> list[str]:
    return [element.text for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture(scope="module")
def markup_report(tmp_path_factory):
    """A sweep with markup wherever a model or a user can put text."""
    sweep = tmp_path_factory.mktemp("awkward")
    shown = [{"role": SCRIPT, "content": SCRIPT}]
    run = {
        "samples": [make_transcript(f"said {SCRIPT}\ud83d", shown=shown, notes={SCRIPT: SCRIPT}) | {"problem": SCRIPT}],
        "metrics": [{"step": 1, "loss": 1.0}],
        "config": {"panels": {SCRIPT: {"../$\\title$": ["loss"]}}},
    }
    names = [MARKUP, SCRIPT, "_hidden\x1b[2J\nline", *FORMULAS]
    jobs = [add_job(sweep, name, 0, 0.25, **run) for name in names]
    jobs.append({"arm": "failed", "seed": 0, "directory": "none", "error": SCRIPT})
    return write_report([make_sweep(sweep, {"base": [0.5]}, jobs, name=SCRIPT, command=SCRIPT)])


def test_page_has_no_scripts_or_external_resources(markup_report):
    page = ParsedPage(markup_report.path)
    assert f"said {SCRIPT}" in page.text
    assert not page.tags & {"script", "i"}
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    urls = [value for name, value in page.attributes if name in ("src", "href")]
    assert urls
    assert all(url.startswith(("data:", "#")) for url in urls)


def test_csv_escapes_formulas_but_not_numbers(markup_report):
    with (markup_report.path.parent / "report/table.csv").open() as file:
        rows = {row["arm"]: row for row in csv.DictReader(file)}
    assert [rows[f"'{formula}"]["difference"] for formula in FORMULAS] == ["-0.25"] * 4


def test_names_are_escaped_in_markdown_latex_and_terminal(markup_report):
    directory = markup_report.path.parent / "report"
    assert r"[a\](b)\|\*c\* \$\\nope\$ 5% x\_y\&z \<i\>" in (directory / "table.md").read_text()
    latex = r"{[}a{]}(b)\textbar{}{*}c{*} \$\textbackslash{}nope\$ 5\% x\_y\&z \textless{}i\textgreater{}"
    assert latex in (directory / "table.tex").read_text()
    assert "\x1b" not in markup_report.text


def test_names_are_escaped_in_figures(markup_report):
    labels = read_figure_labels(markup_report.path.parent / "report/figures/title.svg")
    assert {MARKUP, "../$\\title$", "_hidden [2J line"} <= set(labels)


def test_figures_match_panels_and_logged_metrics(tmp_path):
    panels = {"Mine": {"Gaps": ["gap", "gap_p99"], "Never logged": ["absent"], "Dropped": None}}
    metrics = [{"step": step, "gap": 1000 + step, "gap_p99": 1010, "extra": np.nan} for step in range(3)]
    run = make_run(tmp_path / "run", config={"panels": panels}, metrics=metrics)
    figures = run / "report/figures"
    assert "1 logged metric that no panel names" in ParsedPage(write_report([run]).path).text
    assert {path.name for path in figures.iterdir()} == {"gaps.svg", "extra.svg"}
    assert {"Gaps", "gap", "gap_p99", "1010"} <= set(read_figure_labels(figures / "gaps.svg"))
    assert not any("100" in label for label in read_figure_labels(figures / "extra.svg"))  # scaled to its own data
    write_jsonl(run / "metrics.jsonl", [{"step": 1, "gap": 1}])
    write_report([run])
    assert [path.name for path in figures.iterdir()] == ["gaps.svg"]


def make_run_data(*values) -> RunData:
    return RunData(Path(), 0, metrics=[{"step": step, "x": value} for step, value in enumerate(values)])


def test_curve_is_mean_and_range_of_finite_values():
    curve = aggregate_curve([make_run_data(1, 2, np.nan, 7), make_run_data(3, None, np.inf), make_run_data(8, 4)], "x")
    np.testing.assert_equal(curve.mean, [4, 3, np.nan, 7])
    np.testing.assert_equal([curve.low, curve.high], [[1, 2, np.nan, 7], [8, 4, np.nan, 7]])


def test_long_curve_averages_adjacent_steps():
    curve = aggregate_curve([make_run_data(*range(0, 4 * MAX_POINTS, 2))], "x")
    np.testing.assert_equal([curve.steps[:2], curve.mean[:2]], [[0.5, 2.5], [1, 5]])


def test_transcript_shows_reward_advantage_and_notes(tmp_path):
    sample = make_transcript("up", split="train", reward=0.125, advantage=-0.75, stop="length", notes={"prm": 0.5})
    text = ParsedPage(write_report([make_run(tmp_path / "run", samples=[sample])]).path).text
    for expected in (
        "Which way?",
        "reward 0.125",
        "advantage -0.75",
        "length limit",
        "prm 0.5",
        "Every episode",
    ):
        assert expected in text


@pytest.mark.parametrize("padding", [0, 30_000])
def test_transcript_selection_spans_steps_and_scores(tmp_path, padding):
    samples = [
        make_transcript(f"reply-{step} {'x' * padding}", "train", step, score)
        for step in range(1, 101)
        for score in (1.0, 1.0, 0.0, None)
    ]
    run = make_run(tmp_path / "run", samples=[*samples, make_transcript("the final test", step=100)])
    with (run / "samples.jsonl").open("a") as file:
        file.write('{"step": 101')
    report = write_report([run])
    text = ParsedPage(report.path).text
    for expected in ("reply-1 ", "reply-100 ", "the final test", "score 0", "score none"):
        assert expected in text
    assert re.search(r"A selection of \d+", text)
    assert report.path.stat().st_size < 500_000
