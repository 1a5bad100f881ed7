"""Times isolated grading beside OpenAI's unisolated human-eval harness, on HumanEval's reference solutions."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from measuring import print_table, run_command, run_tenfold

from tenfold.utils.files import format_jsonl
from tenfold.utils.machine import count_usable_cpus

HARNESS = """
import sys
from human_eval.evaluation import evaluate_functional_correctness
assert evaluate_functional_correctness(sys.argv[1], [1], int(sys.argv[2]))["pass@1"] == 1
"""
PROBLEMS = "import json, human_eval.data as data; print(json.dumps(list(data.read_problems().values())))"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--harness-python", required=True, help="the Python of an environment with human-eval")
    parser.add_argument("--copies", type=int, default=20, help="of each solution")
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    problems = json.loads(subprocess.check_output([options.harness_python, "-c", PROBLEMS]))
    rows = [
        {"index": index, "task_id": problem["task_id"], **dict.fromkeys(["response", "completion"], program)}
        for copy in range(options.copies)
        for index, problem in enumerate(problems)
        for program in [f"{problem['canonical_solution']}\n# {copy}\n"]
    ]
    times: dict[str, list[float]] = {"Tenfold, isolated": [], "human-eval": []}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "problems.jsonl").write_text(format_jsonl(problems))
        Path(samples := f"{directory}/samples.jsonl").write_text(format_jsonl(rows))
        for repeat in range(options.repeats):
            overrides = f"task=humaneval task.path={directory}/problems.jsonl responses={samples}"
            tenfold_result = run_tenfold(Path(directory, str(repeat)), f"experiment=score {overrides}")
            harness_result = run_command(
                [options.harness_python, "-c", HARNESS, samples, str(count_usable_cpus())], Path(directory)
            )
            times["Tenfold, isolated"].append(tenfold_result.seconds)
            times["human-eval"].append(harness_result.seconds)
            summary = tenfold_result.summary
            if summary["score"] != 1:
                sys.exit(f"Not every reference solution passed: {summary['score']}")
            times.setdefault("Tenfold, without its start and report", []).append(summary["cost"]["seconds"])
    print_table(
        [
            {f"{len(rows)} programs": name, "programs a second": len(rows) / median(seconds)}
            for name, seconds in times.items()
        ]
    )


if __name__ == "__main__":
    main()
