"""The root pyproject.toml installs everything, so it must say what the packages say."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ROOT_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PARTS = {path.parent: tomllib.loads(path.read_text()) for path in ROOT.glob("packages/*/pyproject.toml")}


def test_dependencies_are_those_of_the_packages():
    declared = {name for part in PARTS.values() for name in part["project"]["dependencies"]}
    assert set(ROOT_PROJECT["project"]["dependencies"]) == declared - {"tenfold-core"}


def test_every_paper_has_entry_point_and_import_contract():
    papers = {}
    for part in PARTS.values():
        papers |= part["project"].get("entry-points", {}).get("tenfold.papers", {})
    assert ROOT_PROJECT["project"]["entry-points"]["tenfold.papers"] == papers
    layer = ROOT_PROJECT["tool"]["importlinter"]["contracts"][0]["layers"][0]
    assert set(layer.split(" | ")) == set(papers.values())


def test_wheel_includes_every_source_directory():
    def list_wheel_directories(project):
        return project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]

    assert {ROOT / name for name in list_wheel_directories(ROOT_PROJECT)} == {
        at / name for at, part in PARTS.items() for name in list_wheel_directories(part)
    }


@pytest.mark.parametrize("directory", sorted(PARTS), ids=lambda directory: directory.name)
def test_package_declares_what_it_imports(directory):
    def normalize_name(names):
        return {re.split("[<>=!;]", name)[0].lower().replace("_", "-") for name in names}

    nodes = [node for file in directory.glob("src/**/*.py") for node in ast.walk(ast.parse(file.read_bytes()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    outside = {name.partition(".")[0] for name in modules if not name.startswith("tenfold")} - sys.stdlib_module_names
    project, owners = PARTS[directory]["project"], packages_distributions()
    declared = normalize_name([*project["dependencies"], *project.get("optional-dependencies", {})])
    assert [name for name in sorted(outside) if not normalize_name(owners.get(name, [name])) & declared] == []
