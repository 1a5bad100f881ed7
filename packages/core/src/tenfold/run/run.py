"""The open run, which an experiment logs to and polls for stop requests."""

import json
import secrets
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from omegaconf import OmegaConf
from tqdm import tqdm

from tenfold.exhibits import EXHIBITS, Exhibit, Table
from tenfold.run.checkpoints import FORMAT_VERSION
from tenfold.run.directory import RUN_RECORD_FILE, DirectoryChoice, read_record
from tenfold.run.fingerprint import Fingerprint, get_git_commit
from tenfold.run.log_forwarding import forward_log_records
from tenfold.run.records import Records
from tenfold.run.tracking import LoggerConfig, WandbTracker
from tenfold.utils.errors import PersistentFailureError, StoppedError, TenfoldError
from tenfold.utils.files import lock_directory, read_jsonl_tail, write_atomically, write_json
from tenfold.utils.redaction import redact, redact_values
from tenfold.utils.signals import handle_signal
from tenfold.utils.timeouts import stop_watchdog

# The default lock is a named semaphore, whose resource tracker process prints a warning when Ray ends it.
tqdm.set_lock(threading.RLock())

STOP_FILE = "stop"  # in a run directory, it requests a stop
MAX_WANDB_TRANSCRIPTS = 200
RECORDED_LIBRARIES = (
    "tenfold",
    "tenfold-core",
    "torch",
    "transformers",
    "peft",
    "ray",
    "vllm",
    "datasets",
    "hydra-core",
)


class Run(Records):
    """A run directory with its log, its W&B run and its stop requests. With `quiet`, nothing is printed.

    A run can be opened on any thread. Closing it restores the signal handlers and the logging configuration.
    """

    def __init__(self, choice: DirectoryChoice, logger: LoggerConfig, quiet: bool = False) -> None:
        self.choice, self.logger, self.quiet = choice, logger, quiet
        self.directory = choice.path.resolve()
        super().__init__(self.directory)
        self.tracker = WandbTracker(logger, self.log_message)
        self.summary: dict[str, Any] | None = None
        self._is_stop_requested = False
        self._exit_stack = ExitStack()

    @contextmanager
    def open(self, config: dict[str, Any], fingerprint: Fingerprint, steps: int) -> Iterator[None]:
        """Lock the directory and load its records. On exit, mark the run as finished or failed."""
        with lock_directory(self.directory, f"Another process is running in {self.choice.path}."), self._exit_stack:
            self._exit_stack.callback(stop_watchdog)
            self.record = self._create_record(config, fingerprint, steps)
            write_json(self.directory / RUN_RECORD_FILE, self.record)
            config = redact_values(config)
            write_atomically(self.directory / "config.yaml", OmegaConf.to_yaml(config))
            for stale_file in ("summary.json", STOP_FILE):
                (self.directory / stale_file).unlink(missing_ok=True)
            self.load_records()
            try:
                self.tracker.start(self.directory, self.record["id"], config, list(self.metrics_by_step.values()))
                with forward_log_records(self.log_message):
                    yield
                self.compact_metrics()
                self.sort_samples()
            except BaseException as error:
                with suppress(OSError):  # a full disk must not hide the original error
                    self.compact_metrics()
                    if isinstance(error, PersistentFailureError):
                        self.drop_unscored_problems()
                self._close("failed", redact(str(error) if isinstance(error, TenfoldError) else repr(error)))
                raise
            else:
                self._close("finished", None)

    def _create_record(self, config: dict[str, Any], fingerprint: Fingerprint, steps: int) -> dict[str, Any]:
        previous_record = read_record(self.directory) or {}
        return {
            "format": FORMAT_VERSION,
            "status": "running",
            "error": None,
            "experiment": config["experiment"],
            "seed": config["seed"],
            "id": previous_record.get("id") or secrets.token_hex(6),
            "steps": steps,
            "source": fingerprint.source,
            "commit": get_git_commit(),
            "forced_past": [*previous_record.get("forced_past", []), *self.choice.ignored_changes],
            "fingerprint": asdict(fingerprint),
        }

    def _close(self, status: str, error: str | None) -> None:
        try:
            write_json(self.directory / RUN_RECORD_FILE, self.record | {"status": status, "error": error})
        finally:
            self.tracker.finish(self.summary, read_jsonl_tail(self.samples_path, MAX_WANDB_TRANSCRIPTS))

    def request_stop(self) -> None:
        """Make `should_stop` true. Any thread may call this."""
        self._is_stop_requested = True

    def stop_on_sigterm(self) -> None:
        """Treat SIGTERM as a stop request until the run closes. Off the main thread, do nothing."""
        self._exit_stack.enter_context(handle_signal(signal.SIGTERM, lambda *_: self.request_stop()))

    @property
    def should_stop(self) -> bool:
        return self._is_stop_requested or (self.directory / STOP_FILE).exists()

    def raise_if_stop_requested(self) -> None:
        """Raise StoppedError if `should_stop`. Call it only where the run can resume."""
        if self.should_stop:
            raise StoppedError(f"Stopped on request. The same command resumes the run in {self.choice.path}.")

    def log_message(self, message: str) -> None:
        """Redact `message`, append it to log.txt and print it."""
        message = redact(message)
        with (self.directory / "log.txt").open("a", encoding="utf-8") as log_file:
            log_file.write(message + "\n")
        if not self.quiet:
            tqdm.write(message)
            sys.stdout.flush()

    def create_progress_bar(self, name: str, total: int, initial: int = 0, leave: bool = True) -> tqdm:
        """Return a tqdm bar. Without `leave`, it is shown only on a terminal, and is erased when it closes."""
        disable = None  # tqdm then disables the bar if the output is not a terminal
        if self.quiet or leave:
            disable = self.quiet
        refresh_seconds = 0.1 if sys.stderr.isatty() else 30  # a log file keeps every refresh
        return tqdm(
            desc=name,
            total=total,
            initial=initial,
            disable=disable,
            leave=leave,
            smoothing=0.1,
            mininterval=refresh_seconds,
        )

    def iterate_chunks[Item](
        self, name: str, items: Sequence[Item], chunk_size: int, completed_count: int = 0
    ) -> Iterator[Sequence[Item]]:
        """Yield `items` in chunks, with a progress bar, and check for a stop request before each chunk."""
        with self.create_progress_bar(name, completed_count + len(items), completed_count) as progress_bar:
            for start in range(0, len(items), chunk_size):
                self.raise_if_stop_requested()
                chunk = items[start : start + chunk_size]
                yield chunk
                progress_bar.update(len(chunk))

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Record `metrics`, send them to W&B, and print those that `logger.show` lists."""
        super().log_metrics(step, metrics)
        row = {name: self.metrics_by_step[step][name] for name in ["step", *metrics]}
        self.tracker.log_metrics(row)
        always_shown = [name for name in row if name.endswith(("/truncated", "/unscored")) and "train/" not in name]
        shown_names = [name for name in dict.fromkeys([*self.logger.show, *always_shown]) if name in row]
        if shown_names:
            self.log_message("  ".join([f"step {step}", *(f"{name} {row[name]:.3f}" for name in shown_names)]))

    def show(self, exhibit: Exhibit) -> None:
        """Add `exhibit` to the report, replacing an earlier one with the same title. A table is also printed."""
        if isinstance(exhibit, Table):
            self.log_message(exhibit.as_text())
        path = self.directory / EXHIBITS
        exhibits = json.loads(path.read_bytes()) if path.exists() else {}
        exhibits[exhibit.title] = {"kind": type(exhibit).__name__} | asdict(exhibit)
        write_json(path, exhibits)

    def write_summary(self, results: dict[str, Any]) -> None:
        """Write summary.json: `results`, the library versions, the commit and the source hash."""
        versions = {"python": sys.version.split()[0]}
        for library in RECORDED_LIBRARIES:
            with suppress(PackageNotFoundError):
                versions[library] = version(library)
        summary = results | {"versions": versions} | {key: self.record[key] for key in ("format", "commit", "source")}
        write_json(self.directory / "summary.json", summary)
        self.summary = summary
