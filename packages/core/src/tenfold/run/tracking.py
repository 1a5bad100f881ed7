"""Logs a run to W&B: online with a login and offline without. W&B never prompts, and never makes a run fail."""

import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

TABLE_COLUMNS = ["step", "split", "problem", "score", "reward", "transcript"]


class WandbMode(StrEnum):
    """The values of `logger.mode`."""

    auto = "auto"  # WANDB_MODE if it is set; otherwise online with a login, and offline without
    offline = "offline"
    disabled = "disabled"


@dataclass
class LoggerConfig:
    """What a run logs to W&B, to the terminal and to samples.jsonl."""

    mode: WandbMode = WandbMode.auto  # whether to use W&B, and whether to connect to its server
    project: str = "tenfold"  # the W&B project
    entity: str | None = None  # the W&B team or user; by default that of the login
    group: str | None = None  # the W&B group; by default a sweep sets its own name
    timeout_seconds: float = 30  # the maximum wait for W&B, at the start and at the end of a run
    transcripts: int = 8  # training episodes recorded per step
    show: list[str] = field(default_factory=list)  # metrics printed at each step


def is_logged_in() -> bool:
    """Return whether W&B has credentials, without a prompt or a network request."""
    import wandb

    if wandb.run is not None:  # `login` returns False while the calling program has a run of its own
        return not wandb.run.offline
    settings = wandb.setup().settings
    silent, mode = settings.silent, settings.mode
    # Unless it is silent, `login` queries the server for the user name. Unless it is online, it returns False.
    settings.silent, settings.mode = True, "online"
    try:
        return wandb.login(prompt=False, verify=False)
    finally:
        settings.silent, settings.mode = silent, mode


class _WandbService:
    """Counts the trackers that use W&B's service process, which W&B names in the variable WANDB_SERVICE."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.user_count = 0
        self.is_owned = False  # False if the calling program started the service

    def acquire(self) -> None:
        with self.lock:
            if not self.user_count:
                self.is_owned = "WANDB_SERVICE" not in os.environ
            self.user_count += 1

    def release(self) -> None:
        """Shut the service down, unless the calling program or another tracker uses it."""
        with self.lock:
            self.user_count -= 1
            wandb = sys.modules.get("wandb")
            if wandb and self.is_owned and not self.user_count and wandb.run is None:
                with suppress(Exception, SystemExit):  # `teardown` calls sys.exit if the service failed
                    wandb.teardown()


_service = _WandbService()


class WandbTracker:
    """One run's W&B run. Errors of W&B are passed to `log_message`, each once, and are not raised."""

    def __init__(self, config: LoggerConfig, log_message: Callable[[str], None]) -> None:
        self.config, self.log_message = config, log_message
        self.wandb_run: Any = None
        self._uses_service = False
        self._logged_errors: set[str] = set()

    def start(
        self, directory: Path, run_id: str, run_config: dict[str, Any], metric_rows: Sequence[dict[str, Any]]
    ) -> None:
        """Create or resume the W&B run, and send it those of the earlier `metric_rows` that it lacks."""
        mode = os.environ.get("WANDB_MODE") if self.config.mode == WandbMode.auto else str(self.config.mode)
        if mode == "disabled":
            return
        _service.acquire()
        self._uses_service = True
        if mode in (None, "", "online"):
            with self._suppress_errors():
                if is_logged_in():
                    self._init_online_run(directory, run_id, run_config)
        with self._suppress_errors():
            if self.wandb_run is None:
                self._init_run("offline", directory, run_id, run_config)
                self.log_message(f"W&B: offline. {self._describe_upload_command()}")
            self.wandb_run.define_metric("*", step_metric="step")
            remote_summary = {} if self.wandb_run.offline else dict(self.wandb_run.summary)
            for row in _iterate_unsent_rows(metric_rows, remote_summary):
                self.wandb_run.log(row)

    def log_metrics(self, row: dict[str, Any]) -> None:
        """Send `row`, which has the key `step`."""
        if self.wandb_run:
            with self._suppress_errors():
                self.wandb_run.log(row)

    def finish(self, summary: dict[str, Any] | None, transcripts: Sequence[dict[str, Any]]) -> None:
        """End the W&B run, as failed if `summary` is None, and release W&B's service process."""
        try:
            if self.wandb_run:
                self._finish_run(summary, transcripts)
        finally:
            self.wandb_run = None
            if self._uses_service:
                self._uses_service = False
                _service.release()

    @contextmanager
    def _suppress_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if str(error) not in self._logged_errors:
                self._logged_errors.add(str(error))
                self.log_message(f"W&B failed ({error}). The run continues, and its directory has every record.")

    def _describe_upload_command(self) -> str:
        option = "" if self.wandb_run.offline else "--include-online "
        return f"To upload the run: `wandb sync {option}{shlex.quote(self.wandb_run.settings.sync_dir)}`"

    def _init_online_run(self, directory: Path, run_id: str, run_config: dict[str, Any]) -> None:
        try:
            self._init_run("online", directory, run_id, run_config)
        except Exception:
            # The service keeps `run_id` reserved, and would reject the offline run, so restart it.
            _service.release()
            _service.acquire()
            raise
        self.log_message(f"W&B: {self.wandb_run.url}")

    def _init_run(self, mode: Any, directory: Path, run_id: str, run_config: dict[str, Any]) -> None:
        import wandb

        # The command line and the console output could contain a secret, so W&B receives neither.
        settings = wandb.Settings(
            silent=True,
            console="off",
            save_code=False,
            disable_git=True,
            x_disable_meta=True,
            x_save_requirements=False,
            init_timeout=self.config.timeout_seconds,
            login_timeout=self.config.timeout_seconds,
            finish_timeout=self.config.timeout_seconds,
            finish_timeout_raises=True,
        )
        self.wandb_run = wandb.init(
            project=self.config.project,
            entity=self.config.entity,
            group=self.config.group,
            name=f"{run_config['experiment']}-{directory.name}",
            id=run_id,
            resume="allow" if mode == "online" else None,
            config=run_config,
            dir=directory,
            mode=mode,
            reinit="create_new",
            settings=settings,
        )

    def _finish_run(self, summary: dict[str, Any] | None, transcripts: Sequence[dict[str, Any]]) -> None:
        import wandb

        with self._suppress_errors():
            if transcripts:
                rows = [_build_table_row(transcript) for transcript in transcripts]
                self.wandb_run.log({"transcripts": wandb.Table([*TABLE_COLUMNS], rows)})
        with self._suppress_errors():
            self.wandb_run.summary.update({key: value for key, value in (summary or {}).items() if key != "scores"})
        with self._suppress_errors():
            try:
                self.wandb_run.finish(exit_code=0 if summary else 1)
            except TimeoutError:
                timeout = f"logger.timeout_seconds={self.config.timeout_seconds:g}"
                self.log_message(f"The upload to W&B timed out after {timeout}. {self._describe_upload_command()}")


def _iterate_unsent_rows(rows: Sequence[dict[str, Any]], remote_summary: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`remote_summary` has W&B's last value of each metric. A step takes several calls, so the last may be partial."""
    last_sent_step = remote_summary.get("step", -1)
    for row in rows:
        if row["step"] > last_sent_step:
            yield row
        elif row["step"] == last_sent_step:
            unsent = {name: value for name, value in row.items() if remote_summary.get(name) != value}
            if unsent:
                yield unsent | {"step": last_sent_step}


def _build_table_row(transcript: dict[str, Any]) -> list[Any]:
    lines = []
    for turn in transcript["turns"]:
        lines += [f"{message['role']}: {message['content']}" for message in turn["shown"]]
        lines.append(f"assistant: {turn['response']}")
    return [*(transcript[column] for column in TABLE_COLUMNS[:-1]), "\n".join(lines)]
