"""`task=code`: the reply contains a program, which must pass every test in the sandbox."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import Lock

from tenfold.episode import Episode, Grade, Problem
from tenfold.sandbox.client import Sandbox, run_in_thread
from tenfold.sandbox.programs.imports import find_missing_packages
from tenfold.sandbox.programs.tests import Asserts, Outcome, Tests
from tenfold.tasks.base import RewardPart
from tenfold.tasks.datasets.code_layouts import CodeLayout, CodeProblem
from tenfold.tasks.datasets.table import Record
from tenfold.tasks.datasets.table_task import MALFORMED_ROW_ERRORS, TableTask, read_rows
from tenfold.tasks.graders.code_extraction import extract_program
from tenfold.tasks.graders.code_pruning import parse_program, remove_usage_examples
from tenfold.utils.errors import TenfoldError, require

MAX_LOGGED_PROBLEMS = 5
NO_PROGRAM = Outcome(False, error="The reply has no complete program.")

logger = logging.getLogger(__name__)
_validation_locks = [Lock() for _ in range(64)]  # so that the samples of one problem share one run of its reference


class UngradableError(TenfoldError):
    """No program can be graded on this problem: its tests are unreadable, or cannot pass in this environment."""


@dataclass(eq=False, kw_only=True)
class CodeTask(TableTask):
    """Code generation, scored 1 if the program passes every test and 0 otherwise."""

    layout: CodeLayout = CodeLayout.input_output  # the benchmark whose columns the rows have
    sandbox: Sandbox = field(default_factory=Sandbox)  # runs the programs

    def __post_init__(self) -> None:
        super().__post_init__()
        sys.set_int_max_str_digits(0)  # published test cases hold integers beyond the default of 4,300 digits
        self._missing_packages: set[str] = set()
        self._ungradable_count = 0

    @property
    def expected_columns(self) -> list[str]:
        return ["task_id", "question", "prompt", "test", "test_list", "inputs", "outputs"]

    def parse_questions(self, records: Sequence[Record], key: str, source: str) -> list[CodeProblem]:
        return read_rows(self.layout.parse_row, records, f"{key}: {source}", f"task.layout={self.layout}")

    def require_gradable(self, problem: Problem) -> None:
        self.sandbox.verify_isolation()
        if missing := find_missing_packages(problem.data.libraries, self.sandbox):
            self._missing_packages |= missing
            self.caveat = (
                "Problems that need a missing library are unscored. Install it in the sandbox's environment, or set "
                f"task.sandbox.python to another: pip install {' '.join(sorted(self._missing_packages))}"
            )

    def get_reward_parts(self) -> list[RewardPart]:
        return [RewardPart("tests", {"the program passes every test": 1, "it fails any": 0})]

    def _list_names(self, problem: Problem) -> list[str]:
        """Return the names that a program must define. Some layouts have them only in their tests."""
        tests = self.get_tests(problem)
        return problem.data.names or (tests.exports if isinstance(tests, Asserts) else [])

    def extract_program(self, problem: Problem, reply: str, truncated: bool = False) -> str:
        """Return the program in `reply`, or an empty string if it has none."""
        return extract_program(reply, self._list_names(problem), problem.data.starter_code, truncated)

    def get_tests(self, problem: Problem) -> Tests:
        """Return the tests of `problem`, or raise UngradableError if they are unreadable or empty."""
        try:
            tests = problem.data.tests
            require(tests.case_count, "there are no tests, so any program would pass")
        except (*MALFORMED_ROW_ERRORS, RecursionError, TenfoldError) as error:
            raise UngradableError(f"Its tests cannot be read: {error}") from error
        return tests

    def validate_tests(self, problem: Problem) -> Tests:
        """Return the tests in the most isolated form that works here, or raise UngradableError. This is cached."""
        data = problem.data
        with _validation_locks[hash(problem.id) % len(_validation_locks)]:
            if data.variant_index is None and data.ungradable_reason is None:
                try:
                    data.variant_index = self._select_variant(problem)
                except UngradableError as error:
                    data.ungradable_reason = str(error)
                    self._log_ungradable(problem, error)
        if data.ungradable_reason:
            raise UngradableError(data.ungradable_reason)
        return self.get_tests(problem).list_variants()[data.variant_index]

    def _select_variant(self, problem: Problem) -> int:
        tests, reference = self.get_tests(problem), problem.data.reference
        variants, error = tests.list_variants(), ""
        if isinstance(reference, str) and not parse_program(reference):  # a full reply, or not Python
            reference = self.extract_program(problem, reference)
        if isinstance(reference, str) and reference.strip() and parse_program(reference):
            names = self._list_names(problem)
            program = remove_usage_examples(reference, names) if names else reference
            for index, variant in enumerate(variants):
                if (outcome := variant.run(program, self.sandbox)).passed:
                    return index
            error = f"Its reference solution fails here: {outcome.error.strip().rpartition(chr(10))[2][:300]}"
        if missing := find_missing_packages(problem.data.libraries, self.sandbox):
            error = f"It needs a missing library: pip install {' '.join(sorted(missing))}"
        if error:
            raise UngradableError(error)
        return variants.index(tests.select_variant())

    def _log_ungradable(self, problem: Problem, error: UngradableError) -> None:
        self._ungradable_count += 1
        if self._ungradable_count <= MAX_LOGGED_PROBLEMS:
            logger.warning("Problem %s (counting from 0) is unscored. %s", problem.id, ascii(str(error))[1:-1])
        if self._ungradable_count == MAX_LOGGED_PROBLEMS:
            logger.warning("samples.jsonl gives the cause for any further unscored problem. %s", self.caveat)

    async def grade(self, episode: Episode) -> Grade | None:
        """Score 1 if the program passes every test. A problem on which no program can pass here has no score."""
        turn = episode.turns[-1]
        try:
            tests = await run_in_thread(self.validate_tests, episode.problem)
        except UngradableError as error:
            turn.notes["unscored"] = str(error)
            return None
        program = self.extract_program(episode.problem, turn.reply, truncated=turn.stop == "length")
        outcome = await run_in_thread(tests.run, program, self.sandbox) if program.strip() else NO_PROGRAM
        episode.metrics["program_timeout"] = float(outcome.timeout)
        if not outcome.passed:
            turn.notes["failure"] = outcome.error
        return Grade(float(outcome.passed), float(outcome.passed))
