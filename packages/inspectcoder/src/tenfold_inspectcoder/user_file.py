"""`task=own_file`: the user's program and its failing tests. The sandbox gets copies, so no file is modified."""

import os
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tenfold.episode import Problem
from tenfold.sandbox.client import Sandbox
from tenfold.sandbox.programs.integrity import WILDCARD_VIOLATION
from tenfold.sandbox.programs.tests import Pytest
from tenfold.tasks.code import CodeTask
from tenfold.tasks.datasets.code_layouts import CodeProblem
from tenfold.utils.errors import TenfoldError, require
from tenfold.utils.imports import find_imported_files

MAX_TOTAL_BYTES = 2**25
SETUP_ERROR_HINTS = {
    "ModuleNotFoundError": "The tests need a module that is neither beside them nor in task.sandbox.python:",
    "FileNotFoundError": "The tests need a file that the sandbox lacks. Name it with task.files=[FILE]:",
    "async def functions are not natively supported": "pytest's plugins are not loaded, and this test needs one:",
    "FixtureLookupError": "pytest's plugins are not loaded, and this test needs a fixture that is missing:",
}


@dataclass(eq=False, kw_only=True)
class UserFileTask(CodeTask):
    """A single repair problem: the program at `path`, with the tests at `test_path`."""

    # The limits and interpreter of the test runs.
    sandbox: Sandbox = field(default_factory=lambda: Sandbox(seconds=30, memory_mb=8192))
    test_path: str | None = None  # a pytest or unittest file that imports `path`
    test: str | None = None  # one of its tests, as in TestSum::test_empty; by default all
    requirement: str = "The program must pass its tests."  # the task description in the prompts
    files: list[str] = field(default_factory=list)  # text files that the tests need, besides imported modules

    def _resolve_file(self, key: str, name: str | None) -> Path:
        require(name, "Set the paths of the program and its tests: task.path=my.py task.test_path=test_my.py.")
        require(Path(str(name)).expanduser().is_file(), f"task.{key}: there is no file {name}.")
        return Path(str(name)).expanduser().resolve()

    @cached_property
    def configured_paths(self) -> list[Path]:
        """The program, the test file, and then `files`."""
        keys = [("path", self.path), ("test_path", self.test_path), *(("files", name) for name in self.files)]
        return [self._resolve_file(*key) for key in keys]

    @cached_property
    def root(self) -> Path:
        """The common parent directory of the configured paths, above any package."""
        root = Path(os.path.commonpath([path.parent for path in self.configured_paths]))
        while (root / "__init__.py").exists():
            root = root.parent
        return root

    @cached_property
    def texts(self) -> dict[str, str]:
        """The contents of the files that are copied to the sandbox, by path relative to `root`."""
        program, test, *_ = paths = list(dict.fromkeys(self.configured_paths))
        require(
            len(paths) == len(self.configured_paths),
            "The tests must be in a file of their own, or a patch could rewrite them.",
        )
        directories = [
            parent for path in (program, test) for parent in path.parents if parent.is_relative_to(self.root)
        ]
        conftest_files = [directory / "conftest.py" for directory in directories]
        paths += [file for file in conftest_files if file.exists() and file not in paths]
        texts, total_bytes = {}, 0
        for path in paths:  # grows as imports are found
            total_bytes += path.stat().st_size
            require(total_bytes < MAX_TOTAL_BYTES, "The program and its imports exceed 32 MiB.")
            try:
                texts[path.relative_to(self.root).as_posix()] = text = path.read_bytes().decode()
            except UnicodeDecodeError as error:
                raise TenfoldError(f"{path} is not UTF-8 (at byte {error.start}).") from error
            source = text.lstrip("\ufeff") if path.suffix == ".py" else ""
            imported_files = dict.fromkeys(find_imported_files(path, source, directories))
            paths += [file for file in imported_files if file not in paths and file.is_relative_to(self.root)]
        return texts

    def list_input_files(self) -> dict[str, list[Path]]:
        return {"files": [self.root / name for name in self.texts]}

    def read_questions(self, held_out: bool) -> list[CodeProblem]:
        name, test_file = (path.relative_to(self.root).as_posix() for path in self.configured_paths[:2])
        texts = dict(self.texts)
        buggy, tests = texts.pop(name), Pytest(name, [f"{test_file}::{self.test}" if self.test else test_file], texts)
        return [CodeProblem(self.requirement, lambda: tests, buggy=buggy)]

    def require_gradable(self, problem: Problem) -> None:
        """Reject errors of the test setup, which no patch can fix."""
        tests, stem = problem.data.tests, self.configured_paths[0].stem
        shadows_stdlib = (
            stem in sys.stdlib_module_names and not self.configured_paths[0].with_name("__init__.py").exists()
        )
        require(not shadows_stdlib, f"task.path: the tests would import Python's own {stem} module. Rename the file.")
        errors = tests.collect_errors(problem.data.buggy, self.sandbox)
        if any(WILDCARD_VIOLATION in str(error) for error in errors.values()):  # the user's own matcher objects
            tests.reject_wildcards = False
            errors = tests.collect_errors(problem.data.buggy, self.sandbox)
        require(errors, "No test ran to its end. Check task.test_path and task.test, or raise task.sandbox.seconds.")
        require(any(errors.values()), "The tests pass already, so there is nothing to repair.")
        for error in map(str, errors.values()):
            for pattern, hint in SETUP_ERROR_HINTS.items():
                require(pattern not in error, f"{hint}\n{error}")
        tests.required = [name for name in errors if "::" in name]  # none, if the file cannot even be imported
