"""Adds the files that user code opens during a run to the run's fingerprint."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tenfold.run.directory import read_record
from tenfold.run.fingerprint import Fingerprint, find_input_files
from tenfold.run.run import Run
from tenfold.utils.object_store import is_object_key, load_object
from tenfold.utils.opened_files import hash_input, track_inputs


@contextmanager
def open_with_input_tracking(run: Run, config: dict[str, Any], fingerprint: Fingerprint, steps: int) -> Iterator[None]:
    """Open `run`. On exit, its record lists the files opened now and before any resumption."""
    earlier_paths = (read_record(run.directory) or {}).get("fingerprint", {}).get("opened_files", {})
    fingerprint = replace(fingerprint, opened_files={path: hash_input(Path(path)) for path in earlier_paths})
    scripts = {key: value for key, value in fingerprint.settings.items() if str(value).endswith(".py")}
    source_files = [file for files in find_input_files(scripts).values() for file in files]
    object_keys = filter(is_object_key, fingerprint.settings.values())
    code_objects = {code for key in object_keys for code in load_object(key).code_objects}
    with run.open(config, fingerprint, steps), track_inputs(source_files, code_objects) as tracker:
        try:
            yield
        finally:
            run.record["fingerprint"]["opened_files"] |= tracker.collect_hashes()
