"""The `tenfold` command."""

import argparse
import errno
import os
import sys
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from tenfold import api
from tenfold.cli.commands import COMMANDS
from tenfold.launch import compose, slurm
from tenfold.launch.config_errors import translate_config_errors
from tenfold.launch.job import Job
from tenfold.sweep.multirun import prepend_first_sweep_values
from tenfold.utils.errors import StoppedError, TenfoldError, require
from tenfold.utils.hung_threads import ensure_exit
from tenfold.utils.redaction import redact
from tenfold.utils.terminal import escape_control_characters

USAGE = """\
usage: tenfold experiment=NAME [KEY=VALUE ...]            one run; the same command resumes it
       tenfold -m experiment=NAME KEY=A,B seed=0,1,2      a sweep over every combination
       tenfold study NAME [STUDY] [KEY=VALUE ...]         a method against its baselines, over seeds
       tenfold report DIRECTORY ...                       report.html of runs or sweeps
       tenfold record DIRECTORY                           keep a study's table and plot in experiments/results
       tenfold dashboard experiment=NAME                  create or update its W&B workspace
       tenfold download experiment=NAME [KEY=VALUE ...]   fetch what it needs, for offline nodes
       tenfold plan experiment=NAME [KEY=VALUE ...]       the memory and disk space that it needs
       tenfold slurm ARGUMENT ...                         a run, sweep, study or plan on a Slurm job's nodes

Add `--cfg job` to a run to see all its keys. Common ones: scale=smoke|laptop|paper, seed, run_dir,
model.name, task, task.path, reward.path, sampler, runner.workers, train.steps, train.lr.

experiments:"""


@hydra.main(str(compose.CONFIG_ROOT), "config", compose.VERSION_BASE)
def _run_composed_job(config: DictConfig) -> None:
    api.run_job(Job(compose.remove_hydra_node(config, HydraConfig.get())))


def _run_hydra(arguments: list[str]) -> None:
    """Let Hydra parse the command line, so that `-m`, `--cfg` and its other flags work."""
    compose.find_config_directories()
    arguments = compose.expand_task_lists(arguments)
    is_multirun = not {"-m", "--multirun"}.isdisjoint(arguments)
    sys.argv[1:] = prepend_first_sweep_values(arguments) if is_multirun else arguments
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors propagate to `main`
    add_argument = argparse.ArgumentParser.add_argument

    def add_argument_without_help(parser: argparse.ArgumentParser, *names: str, **options: Any) -> argparse.Action:
        """Hydra 1.3 passes a lazy object as `help`, which Python 3.14 rejects. `main` prints its own usage."""
        options.pop("help", None)
        return add_argument(parser, *names, **options)

    with patch.object(argparse.ArgumentParser, "add_argument", add_argument_without_help):
        _run_composed_job()


def _run_command(arguments: list[str]) -> None:
    if arguments[0] in COMMANDS:
        COMMANDS[arguments[0]](arguments[1:])
    else:
        _run_hydra(arguments)


def _run_on_slurm(arguments: list[str]) -> None:
    """Run the command in this process, so that it receives the job's signals and sets its exit status."""
    require(
        arguments and arguments[0] not in COMMANDS.keys() - {"study", "plan"},
        "usage: tenfold slurm [study NAME | plan | -m] KEY=VALUE ...",
    )
    for argument in arguments:
        require(
            argument != "runner=local" and not argument.lstrip("+").startswith("runner.address="),
            f"`tenfold slurm` starts its own Ray cluster. Remove {argument}.",
        )
    hosts = slurm.list_hosts()
    if len(hosts) == 1:  # the private Ray suffices, and listens on loopback only
        return _run_command(arguments)
    # Hydra's parser needs the overrides to be contiguous.
    index = max((index + 1 for index, argument in enumerate(arguments) if "=" in argument), default=len(arguments))
    with slurm.start_cluster(hosts) as address:
        _run_command([*arguments[:index], f"runner.address={address}", *arguments[index:]])


def _format_error(error: TenfoldError | OSError) -> str:
    message = f"tenfold: {error}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message += ". Free some space on that disk, and the same command resumes from the last checkpoint."
    return escape_control_characters(redact("\n".join([message, *getattr(error, "__notes__", [])])))


def main() -> None:
    """Run the command in `sys.argv`. An expected error becomes one message and an exit status."""
    arguments = sys.argv[1:]
    try:
        with ensure_exit(), translate_config_errors():
            if not arguments or {"-h", "--help"} & set(arguments):
                print(USAGE, *(f"  {name:<16}{line}" for name, line in compose.list_experiments().items()), sep="\n")
            elif arguments[0] == "slurm":
                _run_on_slurm(arguments[1:])
            else:
                _run_command(arguments)
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        sys.exit(130)
    except (TenfoldError, OSError) as error:
        if os.environ.get("TENFOLD_TRACEBACK"):
            raise
        print(_format_error(error), file=sys.stderr)
        sys.exit(143 if isinstance(error, StoppedError) else 1)
