"""Loads datasets from the Hugging Face Hub."""

from dataclasses import dataclass
from pathlib import Path

from tenfold.tasks.datasets.records import ArrowRecord, Record
from tenfold.tasks.datasets.table import read_files
from tenfold.utils.data_files import is_table
from tenfold.utils.errors import TenfoldError, require, summarize_error


@dataclass
class HubConfig:
    """The `task.hub` config keys: a dataset on the Hub, and the names of its splits."""

    name: str | None = None  # the dataset's repository id, or a local directory
    config: str | None = None  # the dataset's configuration name
    revision: str | None = None  # a branch, tag or commit hash
    train: str | None = None  # the name of the training split, or comma-separated patterns of its files
    test: str | None = None  # the same for the test split

    def read_split(self, split: str) -> list[Record]:
        """Return the rows of `split`: a split's name, or comma-separated patterns of the repository's data files."""
        import datasets

        datasets.disable_progress_bars()
        try:
            if is_table(Path(split)):  # this bypasses a repository's loading script
                return read_files(self._download_files(split.split(",")), "task.hub", [])
            name = str(Path(str(self.name)).expanduser())
            data = datasets.load_dataset(name, self.config, split=split, revision=self.revision)
        except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            raise TenfoldError(
                f"task.hub: cannot load {self.name} ({summarize_error(error)}). A gated dataset needs `hf auth login`. "
                "To use a local file instead, set task.path=FILE."
            ) from error
        require(len(data), f"task.hub: the split {split} of {self.name} has no rows.")
        return list(map(ArrowRecord, data.to_list()))

    def _download_files(self, patterns: list[str]) -> list[Path]:
        """`snapshot_download` serves its cache offline, whereas an `hf://` pattern always queries the hub."""
        from huggingface_hub import snapshot_download

        root = Path(str(self.name)).expanduser()
        if not root.is_dir():
            root = Path(
                snapshot_download(str(self.name), repo_type="dataset", revision=self.revision, allow_patterns=patterns)
            )
        files = []
        for pattern in patterns:
            if not (matches := sorted(root.glob(pattern))):
                raise FileNotFoundError(f"no file matches {pattern}")
            files += matches
        return files
