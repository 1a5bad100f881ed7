"""The subcommands of `tenfold`. Each takes the arguments after its name, and imports what only it needs."""

from collections.abc import Callable
from pathlib import Path

from tenfold import api
from tenfold.launch.compose import compose_config
from tenfold.launch.job import Job
from tenfold.utils.errors import require


def run_study(arguments: list[str]) -> None:
    """`tenfold study`"""
    names = [argument for argument in arguments[:2] if "=" not in argument]
    require(names, "usage: tenfold study NAME [STUDY] [KEY=VALUE ...]")
    api.run_study(names[0], arguments[len(names) :], study=names[1] if len(names) > 1 else None)


def record_study(arguments: list[str]) -> None:
    """`tenfold record`"""
    from tenfold.report.record import write_record
    from tenfold.sweep.study import STUDIES_DIRECTORY

    require(len(arguments) == 1, "usage: tenfold record SWEEP_DIRECTORY")
    print(f"Result: {write_record(Path(arguments[0]), STUDIES_DIRECTORY / 'results')}")


def rebuild_report(arguments: list[str]) -> None:
    """`tenfold report`"""
    from tenfold.report import write_report

    require(arguments, "usage: tenfold report DIRECTORY ...")
    report = write_report([Path(argument) for argument in arguments])
    print(f"{report.text}\nReport: {report.path}")


def update_dashboard(arguments: list[str]) -> None:
    """`tenfold dashboard`"""
    from tenfold.report.dashboard import publish_dashboard

    experiment = Job(compose_config(arguments)).build()
    logger = experiment.logger
    print(publish_dashboard(experiment.experiment, experiment.panels, logger.project, logger.entity))


def download_inputs(arguments: list[str]) -> None:
    """`tenfold download`"""
    experiment = Job(compose_config(arguments)).build()
    experiment.prepare()
    experiment.download()
    print("Everything that this config needs is now cached.")


def plan_capacity(arguments: list[str]) -> None:
    """`tenfold plan`"""
    from tenfold.launch.capacity.summary import print_plan

    job = Job(compose_config(arguments))
    print_plan(job.build(), job.choose_directory().path)


COMMANDS: dict[str, Callable[[list[str]], None]] = {
    "study": run_study,
    "report": rebuild_report,
    "record": record_study,
    "dashboard": update_dashboard,
    "download": download_inputs,
    "plan": plan_capacity,
}
