"""Work that several runs have in common, done once. Its directory is named by a hash of its inputs."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tenfold.distributed.base import Placement
from tenfold.run.checkpoints import FORMAT_VERSION
from tenfold.run.run import Run
from tenfold.utils.files import write_json

WAIT_SECONDS = 1


@dataclass
class SharedStages:
    """A mixin for an experiment with such work."""

    stages_dir: str = field(default="outputs/stages", compare=False)  # on a cluster, where every node sees it

    @contextmanager
    def lock_shared_stage(
        self, run: Run, name: str, *keys: str, placement: Placement | None = None, **extra_inputs: Any
    ) -> Iterator[Path]:
        """Lock and yield the stage's directory, which depends on the source, the config's `keys` and `extra_inputs`.

        Give the `placement` if workers will write there.
        """
        fingerprint = run.record["fingerprint"]
        prefixes = tuple(f"{key}." for key in keys)
        inputs: dict[str, Any] = {
            part: {key: value for key, value in fingerprint[part].items() if f"{key}.".startswith(prefixes)}
            for part in ("settings", "files")
        }
        inputs |= {"format": FORMAT_VERSION, "source": fingerprint["source"], "more": extra_inputs}
        digest = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]
        directory = Path(self.stages_dir).expanduser().resolve() / f"{name}-{digest}"
        directory.mkdir(parents=True, exist_ok=True)
        with _acquire_lock(FileLock(directory / ".lock"), run, name):
            write_json(directory / "stage.json", inputs)
            if placement:
                placement.require_shared_storage(directory / "stage.json", "stages_dir")
            yield directory


def _acquire_lock(lock: FileLock, run: Run, name: str) -> Any:
    has_waited = False
    while True:
        try:
            return lock.acquire(timeout=WAIT_SECONDS)
        except Timeout:
            run.raise_if_stop_requested()
            if not has_waited:
                run.log_message(f"Waiting for another run, which is computing the shared stage '{name}'.")
            has_waited = True
