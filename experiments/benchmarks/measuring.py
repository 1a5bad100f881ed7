"""Shared by the benchmarks: timing a command, synthetic prompts, and the result table."""

import json
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
from tabulate import tabulate

from tenfold.sampling.chat import ChatRenderer
from tenfold.utils.files import read_jsonl

BENCHMARK_DIRECTORY = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "river stone window garden market winter letter engine forest bridge music paper cloud horse".split()  # noqa: SIM905


class RunResult(NamedTuple):
    directory: Path
    seconds: float
    gigabytes: float  # peak memory

    @property
    def rows(self) -> list[dict[str, Any]]:
        return list(read_jsonl(self.directory / "metrics.jsonl"))

    @property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.directory / "summary.json").read_bytes())

    def get_warm_median(self, key: str) -> float:
        """Return the median of a metric over the steps after the first."""
        return median(row[key] for row in self.rows[1:])


def _measure_memory(process: psutil.Process) -> int:
    """Return the bytes of `process` and its descendants, with shared pages counted once if the OS reports PSS."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            info = member.memory_full_info()
            total += getattr(info, "pss", info.rss)
    return total


def run_command(command: list[str], directory: Path, measure_memory: bool = False) -> RunResult:
    """Run and time `command`. Measuring memory takes CPU time from it, so that is optional and infrequent."""
    peak, start_time = 0, time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, stdout=output, stderr=output)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, _measure_memory(process) if measure_memory else 0)
                process.wait(2)
        if process.returncode:
            output.seek(0)
            sys.exit(output.read())
    return RunResult(directory, time.perf_counter() - start_time, peak / 1e9)


def run_tenfold(directory: Path, overrides: str, measure_memory: bool = False) -> RunResult:
    """Run the `tenfold` command with its default runner."""
    return run_command(
        [sys.executable, "-m", "tenfold", f"run_dir={directory}", "logger=offline", *overrides.split()],
        directory,
        measure_memory,
    )


def run_baseline(
    python: str, script: str, directory: Path, workload: dict[str, Any], measure_memory: bool = False
) -> RunResult:
    """Run another library's script, which writes `metrics.jsonl` as Tenfold does."""
    directory.mkdir()
    return run_command(
        [python, str(BENCHMARK_DIRECTORY / script), json.dumps(workload | {"directory": str(directory)})],
        directory,
        measure_memory,
    )


def create_prompt(renderer: ChatRenderer, token_count: int, rng: random.Random) -> list[dict[str, str]]:
    """Return a prompt of exactly `token_count` tokens with the chat template. Prompts share only its header."""

    def create_messages(count: int) -> list[dict[str, str]]:
        return [{"role": "user", "content": " ".join(words[:count])}]

    words = rng.choices(WORDS, k=token_count)
    return create_messages(
        max(1, token_count - (len(renderer.encode_prompt(create_messages(token_count))) - token_count))
    )


def print_table(rows: list[dict[str, Any]]) -> None:
    print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=".2f"), end="\n\n", flush=True)
