import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
import requests
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tenfold_reposearch_r1.ask import parse_citations
from tenfold_reposearch_r1.repository import Passage, Repository
from tenfold_reposearch_r1.tools import USAGE, RepositoryTools, ToolError, truncate_middle

FILES = {
    "repo/a.py": "import os\r\n\x0c\r\ndef a.b():\r\n    return 'x $(ls)'\r\n",
    "repo/pkg/long.py": "word\n" * 300,
    "repo/pkg/more.py": "word\n",
    "repo/pkg/.gitignore": "*.log\n!kept.log\n",
    "repo/pkg/kept.log": "",
    "repo/pkg/run.log": "SECRET",
    "repo/picture.png": "\0SECRET",
    "repo/.env": "SECRET",
    "repo/.git/config": "SECRET",
    "repo/.gitignore": "!\n[z-a]\nbuild/\nlocal.*\n",
    "repo/pkg/local.yaml": "SECRET",
    "repo/.git/info/exclude": "mine.txt",
    "repo/pkg/mine.txt": "SECRET",
    "repo/build/keys.txt": "SECRET",
    "repo-other/keys.txt": "SECRET",
}


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tools")
    for name, text in FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode())
    links = {
        "out": "../repo-other",
        "out.txt": "../repo-other/keys.txt",
        "env.txt": ".env",
        "loop": "loop",
        "b.py": "a.py",
    }
    for name, target in links.items():
        (directory / "repo" / name).symlink_to(target)
    os.mkfifo(directory / "repo/pipe")
    return RepositoryTools(Repository(directory / "repo"))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("list_files_in_folder /repo/", "/repo/a.py\n/repo/b.py\n/repo/picture.png\n/repo/pkg/"),
        ("list_files_in_folder /repo/pkg", "/repo/pkg/kept.log\n/repo/pkg/long.py\n/repo/pkg/more.py"),
        ("review_file -f /repo/pkg/../b.py -s 3 -e 9", "3: def a.b():\n4:     return 'x $(ls)'"),
        ("search_file_in_folder -f '*o*.py' -p /repo", "Files found: 2\n/repo/pkg/long.py\n/repo/pkg/more.py"),
        ("search_symbol_in_file -i '$(ls)' -f /repo/a.py", "4:     return 'x $(ls)'"),
        ("search_symbol_in_file -i i.port -f /repo/a.py", "No match."),
        ("search_keyword_in_folder -k a.b -p /repo", "/repo/a.py: 1\n/repo/b.py: 1"),
        ("search_keyword_in_folder -k SECRET -p /repo", "No match."),
    ],
)
def test_command_returns_expected_output(tools, command, expected):
    assert tools.run_command(command) == expected


def test_subdirectory_applies_ignore_rules_of_parents(tools):
    assert list(Repository(tools.repository.directory / "pkg").files) == [
        "/repo/kept.log",
        "/repo/long.py",
        "/repo/more.py",
    ]


def test_tool_output_is_truncated_at_limits(tools):
    lines = tools.run_command("review_file -f /repo/pkg/long.py -s 5 -e 300").splitlines()
    assert (lines[0], lines[-2], "Cut at line 105" in lines[-1]) == ("5: word", "105: word", True)
    assert tools.run_command("search_keyword_in_folder -k word -p /repo").splitlines()[0] == "/repo/pkg/long.py: 200"
    assert truncate_middle("a" * 50 + "b" * 50, 10) == "aaaaa\n[...]\nbbbbb"


@pytest.mark.parametrize(
    "path",
    [
        "/repo/../repo-other/keys.txt",
        "/repo-other/keys.txt",
        "/repo/out/keys.txt",
        "/repo/out.txt",
        "/repo/env.txt",
        "/repo/.env",
        "/repo/build/keys.txt",
        "/repo/pkg/run.log",
        "/repo/pipe",
        "/repo/picture.png",
        "a.py",
    ],
)
def test_review_file_rejects_paths_outside_snapshot(tools, path):
    with pytest.raises(ToolError):
        tools.run_command(f"review_file -f {path} -s 1 -e 1")


@pytest.mark.parametrize(
    "command",
    [
        "",
        "run x",
        "cat /repo/a.py",
        "review_file -s 1 -e 2 -f /repo/a.py",
        "review_file -f /repo/a.py -s 0 -e 1",
        "review_file -f /repo/a.py -s 9 -e 9",
        "list_files_in_folder '/repo",
        "list_files_in_folder /repo; ls",
    ],
)
def test_invalid_command_raises_tool_error(tools, command):
    with pytest.raises(ToolError):
        tools.run_command(command)


@given(st.sampled_from(sorted(USAGE)), st.data())
def test_arbitrary_arguments_raise_only_tool_error(tools, name, data):
    argument = st.sampled_from(["/repo", "/repo/a.py", "1", "²", "[", "9" * 5000]) | st.text(max_size=5)
    words = [token if token[0] == "-" else data.draw(argument) for token in USAGE[name][0].split()]
    with suppress(ToolError):
        assert "SECRET" not in tools.run_command(" ".join([name, *words]))


def test_keyword_counts_match_grep():
    directory = Path(requests.__file__).parent
    grep_lines = subprocess.check_output(
        ["grep", "-rcF", "--include=*.py", "proxies[", "."], cwd=directory, text=True
    ).split()
    expected = sorted(f"/repo{line[1:]}".replace(":", ": ") for line in grep_lines if not line.endswith(":0"))
    assert (
        RepositoryTools(Repository(directory)).run_command("search_keyword_in_folder -k proxies[ -p /repo").splitlines()
        == expected
        != []
    )


def test_citations_resolve_to_existing_passages(tools):
    citations = parse_citations(
        "See `a.py:3`, /repo/pkg/long.py:5-7, more.py line 2 and nope.py:1 at 10:30 on http://example.com:80.",
        tools.repository,
    )
    assert list(citations.values()) == [Passage("/repo/a.py", 3, 3), Passage("/repo/pkg/long.py", 5, 7), None, None]


@pytest.mark.slow
def test_tools_take_under_one_second_on_large_repository():
    tools = RepositoryTools(Repository(Path(transformers.__file__).parent))
    assert len(tools.repository.texts) > 2000
    for command in [
        "list_files_in_folder /repo/models",
        "review_file -f /repo/modeling_utils.py -s 900 -e 1000",
        "search_file_in_folder -f '*llama*' -p /repo",
        "search_symbol_in_file -i self -f /repo/modeling_utils.py",
        "search_keyword_in_folder -k occurs_nowhere -p /repo",
    ]:
        started = time.process_time()
        tools.run_command(command)
        print(command, cpu_seconds := time.process_time() - started)
        assert cpu_seconds < 1
