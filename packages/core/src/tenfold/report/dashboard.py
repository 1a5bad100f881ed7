"""An experiment's W&B workspace, built from the config's `panels`."""

import hashlib
from collections.abc import Mapping
from typing import Any

from tenfold.run.panels import PanelSections, parse_panel_sections
from tenfold.run.tracking import is_logged_in
from tenfold.utils.errors import TenfoldError, require

NO_LOGIN_MESSAGE = """\
The dashboard needs a W&B login. RunData `wandb login`, or set WANDB_API_KEY, and try again.
Runs made without a login were kept offline. Upload them with `wandb sync RUN_DIR/wandb/offline-run-*`.
`tenfold report RUN_DIR` plots the same panels without an account."""

FIND_VIEW_QUERY = """
query View($entityName: String, $name: String, $viewName: String) {
  project(name: $name, entityName: $entityName) {
    allViews(viewType: "project-view", viewName: $viewName) { edges { node { id } } }
  }
}"""


def publish_dashboard(experiment: str, panels: Mapping[str, Any], project: str, entity: str | None) -> str:
    """Create or update the experiment's workspace in the project, and return its URL."""
    sections = parse_panel_sections(panels)
    require(sections, f"The experiment {experiment} declares no `panels`, so it has no dashboard.")

    import wandb

    try:
        require(is_logged_in(), NO_LOGIN_MESSAGE)
        api = wandb.Api()
        entity = entity or api.settings["entity"] or api.default_entity
        require(entity, "Your W&B account has no default entity. Set WANDB_ENTITY to a team or user name.")
        workspace = _build_workspace(experiment, sections, project, str(entity))
        _bind_to_saved_view(api, workspace, experiment)
        return workspace.save().url
    except TenfoldError:
        raise
    except Exception as error:  # W&B has no public exception class for a failed request
        raise TenfoldError(f"Could not save the dashboard in the W&B project {project}: {error}") from error


def _build_workspace(experiment: str, sections: PanelSections, project: str, entity: str) -> Any:
    import wandb_workspaces.reports.v2 as reports
    import wandb_workspaces.workspaces as workspaces

    def build_plot(title: str, metrics: list[str]) -> Any:
        return reports.LinePlot(
            title=title,
            x="step",
            y=list(metrics),
            groupby=reports.Config("arm"),
            groupby_aggfunc="mean",
            groupby_rangefunc="minmax",
        )

    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=f"Tenfold: {experiment}",
        sections=[
            workspaces.Section(name=name, panels=[build_plot(*panel) for panel in panels.items()], is_open=True)
            for name, panels in sections.items()
        ],
        settings=workspaces.WorkspaceSettings(x_axis="step", max_runs=50),
        runset_settings=workspaces.RunsetSettings(
            filters=[workspaces.Config("experiment") == experiment], groupby=[workspaces.Config("arm")]
        ),
    )


def _bind_to_saved_view(api: Any, workspace: Any, experiment: str) -> None:
    """Make `workspace.save()` update the experiment's existing view instead of adding a copy.

    wandb-workspaces names each new view at random, and has no public API to name or list views. This function
    therefore uses its private attributes, and pyproject.toml bounds its version.
    """
    from wandb_workspaces.workspaces.internal import execute_graphql

    name = f"nw-tenfold{hashlib.sha256(experiment.encode()).hexdigest()[:10]}-v"
    workspace._internal_name = name
    variables = {"entityName": workspace.entity, "name": workspace.project, "viewName": name}
    project = execute_graphql(api, FIND_VIEW_QUERY, variables)["project"]
    if project is None:
        api.create_project(workspace.project, workspace.entity)
    elif views := project["allViews"]["edges"]:
        workspace._internal_id = views[0]["node"]["id"]
