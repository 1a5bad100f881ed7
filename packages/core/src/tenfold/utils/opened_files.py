"""Records the files that a run reads although no config key names them, such as a reward function's lookup table."""

import ast
import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

READ_EVENTS = ("open", "os.listdir", "os.scandir", "sqlite3.connect")
MISSING = "missing"

_trackers: list[InputTracker] = []  # of all open runs; the audit hook, which cannot be removed, is idle without any
_current_tracker: ContextVar[InputTracker | None] = ContextVar("current_tracker", default=None)


def hash_input(path: Path) -> str:
    """Hash a file's contents or a directory's entry names."""
    try:
        if path.is_dir():
            return hashlib.sha256(repr(sorted(entry.name for entry in path.iterdir())).encode()).hexdigest()[:12]
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:12]
    except OSError:
        pass
    return MISSING


class FileAccesses(NamedTuple):
    """What an `InputTracker` in a worker process reports to the driver's."""

    hashes: dict[Path, str]
    written: set[Path]
    deferred: set[Path]


class InputTracker:
    """Collects the files that are read while a frame of `source_files` or of `code_objects` is on the stack."""

    def __init__(self, source_files: Collection[Path], code_objects: Collection[CodeType] = ()) -> None:
        self.source_files, self.code_objects = source_files, code_objects
        self._reported = FileAccesses({}, set(), set())
        self.source_names = {str(name) for file in source_files for name in (file.absolute(), file.resolve())}
        self.hashes: dict[Path, str] = {}  # at the first read
        self.written: set[Path] = set()
        # Native libraries open files without an audit event, so each file that a string literal names counts too.
        self.deferred = {path for file in source_files for path in _find_named_files(file)}  # hashed at the end
        constants = {constant for code in code_objects for constant in code.co_consts if isinstance(constant, str)}
        self.deferred |= _select_files({Path.cwd() / name for name in constants})

    def record_file(self, path: Path) -> None:
        """Hash `path`, unless it was hashed before."""
        if path not in self.hashes:
            self.hashes[path] = MISSING  # set first, because hashing raises an audit event too
            self.hashes[path] = hash_input(path)

    def handle_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        """Process an audit event of READ_EVENTS that `frame` raised."""
        is_import = bool(frame and frame.f_code.co_filename.startswith("<frozen importlib"))
        while frame and frame.f_code.co_filename not in self.source_names and frame.f_code not in self.code_objects:
            frame = frame.f_back
        if not frame or not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        path = Path(os.path.abspath(os.fsdecode(arguments[0])))  # noqa: PTH100  (keeps symbolic links)
        if is_import and path.suffix == ".pyc":
            with suppress(ValueError):
                path = Path(source_from_cache(str(path)))
        if str(path).startswith(_get_system_prefixes()) or (is_import and path.suffix != ".py"):
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self.written.add(path)
        elif event != "open":
            self.deferred.add(path)
        elif not path.is_dir():
            self.record_file(path)

    def pop_accesses(self) -> FileAccesses:
        """Return the accesses since the last call. Other threads may be adding more."""
        previous = self._reported
        self._reported = hashes, written, deferred = FileAccesses(
            self.hashes.copy(), self.written.copy(), self.deferred.copy()
        )
        new_hashes = dict(hashes.items() - previous.hashes.items())
        return FileAccesses(new_hashes, written - previous.written, deferred - previous.deferred)

    def add_accesses(self, accesses: FileAccesses) -> None:
        """Include another process's accesses. A file keeps its first hash."""
        self.hashes |= {
            path: digest for path, digest in accesses.hashes.items() if self.hashes.get(path, MISSING) == MISSING
        }
        self.written |= accesses.written
        self.deferred |= accesses.deferred

    def collect_hashes(self) -> dict[str, str]:
        """Return hashes by path, without outputs and temporary files. Paths in the working directory are relative."""
        hashes = {path: hash_input(path) for path in self.deferred if path.exists()} | self.hashes
        return {
            str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path): digest
            for path, digest in sorted(hashes.items())
            if path not in self.written and (digest == MISSING or path.exists())
        }


@contextmanager
def track_inputs(source_files: Collection[Path], code_objects: Collection[CodeType] = ()) -> Iterator[InputTracker]:
    """Yield a tracker of the files that `code_objects` and the code in `source_files` read during the block."""
    if source_files or code_objects:
        _install_audit_hook()
    _trackers.append(tracker := InputTracker(source_files, code_objects))
    try:
        with _current_tracker.set(tracker):
            yield tracker
    finally:
        _trackers.remove(tracker)


def get_current_tracker() -> InputTracker | None:
    """Return the tracker of the run that the caller belongs to."""
    return _current_tracker.get()


def record_input_file(path: Path) -> None:
    """Make the current run depend on a file that its data refers to."""
    for tracker in _get_active_trackers():
        tracker.record_file(path.absolute())


def _get_active_trackers() -> list[InputTracker]:
    """Return the current run's tracker. A thread pool does not inherit the context, so there return all."""
    current_tracker = _current_tracker.get()
    return [tracker for tracker in _trackers.copy() if current_tracker in (tracker, None)]


@cache
def _install_audit_hook() -> None:
    def handle_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in READ_EVENTS:
            for tracker in _get_active_trackers():
                tracker.handle_event(event, arguments, sys._getframe().f_back)

    _get_system_prefixes()
    sys.addaudithook(handle_event)


@cache
def _get_system_prefixes() -> tuple[str, ...]:
    """Installed libraries, caches and kernel interfaces are not inputs."""
    directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    directories += ["/proc", "/sys", "/dev", "/etc", str(Path(__file__).parents[1]), str(Path.home() / ".cache")]
    directories += filter(None, map(os.environ.get, ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")))
    return tuple(f"{directory.rstrip('/')}/" for directory in directories)


def _find_named_files(source_file: Path) -> set[Path]:
    try:
        nodes = ast.walk(ast.parse(source_file.read_bytes()))
    except SyntaxError, ValueError:  # reported when the file is imported
        return set()
    names = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return _select_files({parent / name for name in names for parent in (Path.cwd(), source_file.resolve().parent)})


def _select_files(paths: set[Path]) -> set[Path]:
    return {path for path in paths if path.is_file() and not str(path).startswith(_get_system_prefixes())}
