"""`task=easy_bugs`: short functions with one injected bug each, easy enough for a small model to repair."""

import json
from dataclasses import dataclass
from pathlib import Path

import yaml

from tenfold.sandbox.programs.tests import Asserts
from tenfold.tasks.base import Split
from tenfold.tasks.code import CodeTask
from tenfold.tasks.datasets.code_layouts import CodeLayout
from tenfold.tasks.datasets.table import Record


def load_bugs() -> list[Record]:
    """Load the correct programs, each with its bug and its tests."""
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())


@dataclass(eq=False, kw_only=True)
class EasyBugsTask(CodeTask):
    """The packaged bugs. The last test of each is hidden."""

    layout: CodeLayout = CodeLayout.repair_set  # the column layout of the generated records
    part: Split = Split.test  # validation selects every fourth bug, for tuning; test selects the others

    def generate_records(self) -> list[Record]:
        records = []
        for index, bug in enumerate(load_bugs()):
            is_validation = index % 4 == 0
            if self.part != Split.all and is_validation != (self.part == Split.validation):
                continue
            name = bug["code"].split()[1].partition("(")[0]
            assertions = [f"assert {name}{test}" for test in bug["tests"]]
            records.append(
                {
                    "requirement": f"{name} must return {bug['returns']}.",
                    "buggy_solution": bug["code"].replace(*bug["bug"]),
                    "tests": json.dumps(Asserts(assertions, [name]).to_dict()),
                    "visible_tests": json.dumps(Asserts(assertions[:-1], [name]).to_dict()),
                }
            )
        return records
