"""The five read-only commands of RepoQA-Agent. No shell is involved, and every search is literal."""

import posixpath
import shlex
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from tenfold_reposearch_r1.repository import ROOT, Passage, Repository

MAX_SPAN, MAX_PATHS, MAX_MATCHES = 100, 20, 200
USAGE = {
    "list_files_in_folder": ("FOLDER", "what a folder holds"),
    "review_file": ("-f FILE -s START -e END", f"numbered lines, at most {MAX_SPAN} after START"),
    "search_file_in_folder": ("-f NAME -p FOLDER", "files by name; * and ? work"),
    "search_symbol_in_file": ("-i SYMBOL -f FILE", "the lines of a file that hold a text"),
    "search_keyword_in_folder": ("-k WORD -p FOLDER", "the files that hold a text, with a count of lines for each"),
}


class ToolError(Exception):
    """A command failed. The message is shown to the model."""


@dataclass
class RepositoryTools:
    """Executes the agent's commands. Each command in `USAGE` is the method of the same name."""

    repository: Repository
    viewed_passages: list[Passage] = field(default_factory=list)  # the line ranges that were shown to the model

    def run_command(self, command: str) -> str:
        """Parse and execute `command`, and return its output. Raise `ToolError` if it is invalid."""
        try:
            name, *words = shlex.split(command) or [""]
        except ValueError as error:
            raise ToolError(f"The command cannot be read: {error}.") from None
        if name not in USAGE:
            raise ToolError(f"There is no such command. The commands are: {', '.join(USAGE)}.")
        usage_tokens = USAGE[name][0].split()
        pairs = list(zip(usage_tokens, words, strict=False))
        is_valid = all(word == token if token.startswith("-") else word for token, word in pairs)
        if len(words) != len(usage_tokens) or not is_valid:
            raise ToolError(f"Use it as: {name} {USAGE[name][0]}")
        return getattr(self, name)(*(word for token, word in pairs if not token.startswith("-")))

    def list_files_in_folder(self, directory: str) -> str:
        """List the entries of `directory`."""
        return "\n".join(self.repository.children[self._resolve_directory(directory)])

    def review_file(self, file: str, start: str, end: str) -> str:
        """Return the numbered lines from `start` to `end`, at most `MAX_SPAN` after `start`."""
        line_count = len(self.repository.get_lines(path := self._resolve_file(file)))
        if not all(bound.isdecimal() and len(bound) < 12 for bound in (start, end)) or not 1 <= int(start) <= int(end):
            raise ToolError("START and END are line numbers from 1, and END is not before START.")
        if int(start) > line_count:
            raise ToolError(f"The file has only {line_count} lines.")
        self.viewed_passages.append(
            passage := Passage(path, int(start), min(int(end), int(start) + MAX_SPAN, line_count))
        )
        text = self.repository.format_passage(passage)
        if passage.last < min(int(end), line_count):
            text += f"\n(Cut at line {passage.last}. Ask again for more.)"
        return text

    def search_file_in_folder(self, name: str, directory: str) -> str:
        """List the files under `directory` whose base name equals or glob-matches `name`."""
        names = {path: posixpath.basename(path) for path in self._list_files_under(directory)}
        matches = [path for path, base_name in names.items() if base_name == name or fnmatchcase(base_name, name)]
        return "\n".join([f"Files found: {len(matches)}", *matches[:MAX_PATHS]])

    def search_symbol_in_file(self, symbol: str, file: str) -> str:
        """Return the numbered lines of `file` that contain `symbol`."""
        lines = self.repository.get_lines(path := self._resolve_file(file))
        matches = [(line_number, line) for line_number, line in enumerate(lines, 1) if symbol in line]
        self.viewed_passages += [Passage(path, line_number, line_number) for line_number, _ in matches[:MAX_PATHS]]
        return "\n".join(f"{line_number}: {line}" for line_number, line in matches) or "No match."

    def search_keyword_in_folder(self, word: str, directory: str) -> str:
        """Count the lines that contain `word` in each file under `directory`, up to `MAX_MATCHES` in all."""
        counts: list[str] = []
        remaining_matches = MAX_MATCHES
        for path in self._list_files_under(directory):
            if word in self.repository.texts.get(path, ""):
                if not remaining_matches:
                    return "\n".join([*counts, f"(Stopped after {MAX_MATCHES} lines. Search more narrowly.)"])
                count = min(remaining_matches, sum(word in line for line in self.repository.get_lines(path)))
                counts.append(f"{path}: {count}")
                remaining_matches -= count
        return "\n".join(counts) or "No match."

    def _list_files_under(self, directory: str) -> list[str]:
        prefix = self._resolve_directory(directory) + "/"
        return [path for path in self.repository.files if path.startswith(prefix)]

    def _resolve_directory(self, raw_path: str) -> str:
        if (path := _normalize_path(raw_path)) not in self.repository.children:
            raise ToolError(f"There is no folder {path}.")
        return path

    def _resolve_file(self, raw_path: str) -> str:
        if (path := _normalize_path(raw_path)) not in self.repository.texts:
            exists = path in self.repository.files
            raise ToolError(f"{path} is too large, or is not text." if exists else f"There is no file {path}.")
        return path


def _normalize_path(raw_path: str) -> str:
    path = posixpath.normpath(raw_path)
    if not f"{path}/".startswith(f"{ROOT}/"):
        raise ToolError(f"A path must be absolute, and lie under {ROOT}.")
    return path


def truncate_middle(text: str, limit: int) -> str:
    """Keep the first and the last `limit // 2` characters of a longer text."""
    return text if len(text) <= limit else f"{text[: limit // 2]}\n[...]\n{text[-(limit // 2) :]}"
