"""The dashboard, through the real W&B client, against the fake server."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tenfold.run.panels import parse_panel_sections
from tenfold.utils.errors import TenfoldError
from wandb_server import ENTITY, WandbServer

RL_PANELS = yaml.safe_load((Path(__file__).parents[3] / "packages/core/src/tenfold/conf/panels/rl.yaml").read_text())

PUBLISH_SCRIPT = """
import json, sys
from tenfold.report.dashboard import publish_dashboard
from tenfold.utils.errors import TenfoldError

for arguments in json.loads(sys.argv[1]):
    try:
        print(json.dumps(publish_dashboard(*arguments)))
    except TenfoldError as error:
        print(json.dumps(f"error: {error}"))
"""


def publish_in_subprocess(server, home_directory, *calls, logged_in=True) -> list[str]:
    """Make the calls in one new process, and return the URL or error of each."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB")}
    environment |= server.get_environment(home_directory) | {
        "HOME": str(home_directory),
        "NETRC": str(home_directory / "netrc"),
    }
    if not logged_in:
        del environment["WANDB_API_KEY"]
    command = [sys.executable, "-c", PUBLISH_SCRIPT, json.dumps(calls)]
    process = subprocess.run(command, env=environment, cwd=home_directory, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.fixture
def server():
    with WandbServer() as server:
        yield server


def test_workspace_is_created_once_and_then_updated(server, tmp_path):
    (created,) = publish_in_subprocess(server, tmp_path, ["demo", RL_PANELS, "papers", None])
    (view,) = server.views.values()
    assert created == f"{server.url}/{ENTITY}/papers?nw={view.name.split('-')[1]}"

    panels = RL_PANELS | {"Paper": {"Method metrics": ["paper/a", "paper/b"]}}
    updated, other, team = publish_in_subprocess(
        server,
        tmp_path,
        ["demo", panels, "papers", None],
        ["other", RL_PANELS, "papers", None],
        ["demo", RL_PANELS, "papers", "team"],
    )
    assert updated == created != other
    assert "/team/papers?" in team
    assert len(server.views) == 3
    assert server.unknown_operations == []

    spec = server.views[view.id].spec["section"]
    plots = {
        section["name"]: [panel["config"] for panel in section["panels"]]
        for section in spec["panelBankConfig"]["sections"]
    }
    assert {
        name: {plot["chartTitle"]: plot["metrics"] for plot in section} for name, section in plots.items()
    } == panels
    styles = {(plot["xAxis"], plot["groupBy"], plot["groupArea"]) for section in plots.values() for plot in section}
    assert styles == {("step", "arm.value", "minmax")}
    (runs,) = spec["runSets"]
    assert runs["grouping"] == [{"section": "config", "name": "arm.value"}]
    (condition,) = runs["filters"]["filters"]
    assert (condition["key"]["section"], condition["op"], condition["value"]) == ("config", "=", "demo")
    assert condition["key"]["name"].removesuffix(".value") == "experiment"


def test_missing_login_error_gives_instructions(server, tmp_path):
    (message,) = publish_in_subprocess(server, tmp_path, ["demo", RL_PANELS, "papers", None], logged_in=False)
    assert "`wandb login`" in message
    assert "wandb sync RUN_DIR/wandb/offline-run-*" in message
    assert not server.views


@pytest.mark.parametrize("operation", ["Viewer", "UpsertView2"])
def test_denied_request_raises_tenfold_error(server, tmp_path, operation):
    server.denied_operations.add(operation)
    (message,) = publish_in_subprocess(server, tmp_path, ["demo", RL_PANELS, "papers", None])
    assert message.startswith("error: Could not save the dashboard in the W&B project papers")
    assert "permission denied" in message


def test_panels_merge_and_null_omits_entry():
    first, second = {"A": {"x": ["a"], "y": None}, "B": None}, {"A": {"x": ["a", "b"]}, "C": {"z": ["c"]}}
    assert parse_panel_sections(first, None, second) == {"A": {"x": ["a", "b"]}, "C": {"z": ["c"]}}


@pytest.mark.parametrize("panels", [["a"], {"A": ["a"]}, {"A": {"x": "a"}}, {"A": {"x": []}}])
def test_malformed_panels_are_rejected(panels):
    with pytest.raises(TenfoldError, match=r"^panels.* must"):
        parse_panel_sections(panels)
