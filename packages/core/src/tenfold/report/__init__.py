"""Converts run and sweep directories to one offline HTML page, a table in four formats, and figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tenfold.report import tables
from tenfold.report.figures import Figure, render_figures
from tenfold.report.page import render_page
from tenfold.report.results import compare_arms
from tenfold.report.study import read_study
from tenfold.utils.errors import TenfoldError, require
from tenfold.utils.files import write_atomically

__all__ = ["Report", "write_report"]

COMPARISON_DIRECTORY = Path("outputs/comparison")


@dataclass(frozen=True)
class Report:
    """A report that has been written."""

    path: Path  # of report.html
    text: str  # the table and the verdicts, for a terminal


def write_report(directories: Sequence[Path], output_directory: Path | None = None) -> Report:
    """Write `report.html` and `report/`, by default into the only input directory or else COMPARISON_DIRECTORY."""
    require(directories, "Name at least one run or sweep directory to report on.")
    input_directories = list({Path(directory).resolve(): Path(directory) for directory in directories}.values())
    default_directory = input_directories[0] if len(input_directories) == 1 else COMPARISON_DIRECTORY
    output_directory = Path(output_directory or default_directory)
    results = compare_arms(read_study(input_directories))
    figures = render_figures(results)
    files = {
        "report/table.md": tables.render_markdown(results),
        "report/table.csv": tables.render_csv(results),
        "report/table.tex": tables.render_latex(results),
        **{figure.file: figure.svg for figure in figures},
        "report.html": render_page(results, figures, output_directory),
    }
    try:
        (output_directory / Figure.DIRECTORY).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            write_atomically(output_directory / name, text)
        for stale_figure in set((output_directory / Figure.DIRECTORY).glob("*.svg")) - {
            output_directory / name for name in files
        }:
            stale_figure.unlink(missing_ok=True)
    except OSError as error:
        raise TenfoldError(f"Could not write the report into {output_directory}: {error}") from error
    return Report(output_directory / "report.html", tables.render_text(results))
