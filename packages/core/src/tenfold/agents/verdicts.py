"""A run's cache of verdicts, which avoids repeating a paid request, also after a resume."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tenfold.utils.files import append_jsonl, read_jsonl, truncate_partial_line


class VerdictCache:
    """JSON values by key, persisted in `directory` if one is given."""

    def __init__(self, directory: Path | None = None) -> None:
        self.path = directory and directory / "verdicts.jsonl"
        self.entries: dict[str, Any] = {}
        self.unsaved: dict[str, Any] = {}
        if self.path and self.path.exists():
            self.entries = {key: verdict for line in read_jsonl(self.path) for key, verdict in line.items()}
            truncate_partial_line(self.path)

    def add(self, key: str, verdict: Any, save_immediately: bool) -> None:
        """Store a verdict. Defer saving with deterministic batching: a partly saved phase would batch differently."""
        self.entries[key] = verdict
        if save_immediately:
            self._save({key: verdict})
        else:
            self.unsaved[key] = verdict

    @contextmanager
    def save_on_exit(self) -> Iterator[None]:
        """Save the deferred verdicts when the context exits without an error."""
        yield
        self._save(self.unsaved)
        self.unsaved = {}

    def _save(self, verdicts: dict[str, Any]) -> None:
        if self.path and verdicts:
            append_jsonl(self.path, [verdicts])
