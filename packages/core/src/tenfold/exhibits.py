"""What an experiment can put in its report beside curves and transcripts. Pass one to `run.show`."""

from dataclasses import dataclass, field

EXHIBITS = "exhibits.json"


@dataclass
class Exhibit:
    """Plain data, which the report renders. A later exhibit with the same title replaces an earlier one."""

    title: str
    note: str


@dataclass
class Table(Exhibit):
    """Rows of formatted cells."""

    columns: list[str]
    rows: list[list[str]]

    def as_text(self) -> str:
        """Format the table for a terminal."""
        from tabulate import tabulate

        return f"\n{self.title}\n{tabulate(self.rows, self.columns, disable_numparse=True)}"


@dataclass
class Branch:
    """A node of a `Tree`."""

    label: str
    text: str = ""  # shown when the label is opened
    facts: str = ""
    marked: bool = False
    children: list[Branch] = field(default_factory=list)


@dataclass
class Tree(Exhibit):
    """A collapsible tree."""

    root: Branch


@dataclass
class Plot(Exhibit):
    """A line plot, with `x` and `y` as its axis labels."""

    x: str
    y: str
    series: dict[str, list[list[float]]]  # points: x and y, and perhaps the two ends of y's interval


@dataclass
class Drafts(Exhibit):
    """A text as it changes. Each piece is its characters and one of the marks: kept, new, removed, blank."""

    steps: list[list[tuple[str, str]]]
