"""Reward functions and environments in worker processes."""

import asyncio
import gc
import json
import os
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import psutil
import pytest

import pool_tasks
import tenfold
from scripted import ScriptedSampler
from tenfold.agents.registry import AgentRegistry
from tenfold.distributed import pool
from tenfold.distributed.local_runner import LocalRunner
from tenfold.distributed.ray_connection import connect_to_ray
from tenfold.distributed.ray_runner import RayRunner
from tenfold.episode import Episode, Turn
from tenfold.experiments.worker_pools import WorkerPools
from tenfold.launch import compose
from tenfold.launch.job import Job
from tenfold.rl.reward import Reward
from tenfold.sampling.config import SamplingConfig
from tenfold.tasks.base import Split
from tenfold.tasks.environment_calls import (
    EnvironmentContext,
    call_environment,
    create_environment,
    environment_context,
)
from tenfold.tasks.environment_worker import EnvironmentRequest, Operation, ThreadedEnvironmentHandler
from tenfold.tasks.episode_runner import run_episode, step_environment
from tenfold.tasks.qa import QuestionTask
from tenfold.tasks.task_snapshot import TaskSnapshot
from tenfold.utils.errors import CallTimeoutError, PersistentFailureError, StoppedError, TenfoldError
from tenfold.utils.event_loop import run_coroutine
from tenfold.utils.object_store import store_object
from tenfold.utils.timeouts import stop_check


@pytest.fixture(scope="module")
def ray_connection():
    with connect_to_ray(None):
        yield


def create_pools(task, reward=None, runner=None, step_count=1):
    """Return the pools of a minimal experiment, and the list that they log to."""
    problems, messages = list(task.problems(Split.all)), []
    if reward:
        reward.prepare(problems, 10)
    experiment = SimpleNamespace(
        experiment="test",
        task=task,
        reward=reward,
        runner=runner or RayRunner(),
        concurrent_step_count=step_count,
        agents=AgentRegistry({"task": task}, None),
        list_episode_problems=lambda: problems,
    )
    return WorkerPools(experiment, messages.append), messages


@pytest.fixture
def questions(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    rows = [{"question": f"Question {index}?", "answer": str(index)} for index in range(4)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    return QuestionTask(str(tmp_path / "rows.json"))


def create_reward(task, source, **settings):
    path = Path(task.path).with_name("reward.py")
    path.write_text(dedent(source).lstrip())
    return Reward(str(path), **settings)


def grade_steps(task, reward, step_count=1, **options):
    """Grade one reply per problem in each of `step_count` concurrent steps. Return the transcripts and the log."""
    pools, messages = create_pools(task, reward, step_count=step_count, **options)
    batches = [
        [
            Episode(problem, [Turn(task.environment(problem).messages, f"reply {problem.id}", "end", 2)])
            for problem in task.problems(Split.all)
        ]
        for _ in range(step_count)
    ]

    async def grade_batches():
        await asyncio.gather(*(reward.grade(batch, step) for step, batch in enumerate(batches)))

    with pools.start():
        run_coroutine(grade_batches())
    return [episode.to_transcript() for batch in batches for episode in batch], messages


def get_rewards(transcripts):
    return [transcript["reward"] for transcript in transcripts]


@contextmanager
def start_environments(task):
    pools, messages = create_pools(task)
    with pools.start() as started, environment_context.set(EnvironmentContext(task.timeout_seconds, pool=started)):
        yield messages


def run_episodes(task, answer=lambda messages: str(len(messages))):
    """Run one episode per problem concurrently. Return the episodes and the log."""

    async def run_concurrently():
        sampler, problems = ScriptedSampler(answer), task.problems(Split.all)
        return await asyncio.gather(*(run_episode(problem, sampler, SamplingConfig(), 7) for problem in problems))

    with start_environments(task) as messages:
        return run_coroutine(run_concurrently()), messages


def summarize_episodes(episodes):
    return [(episode.to_transcript(), [turn.state for turn in episode.turns]) for episode in episodes]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("experiment=grpo task.environment_workers=-1", "task.environment_workers must be 0 or more"),
        ("experiment=grpo reward.workers=-1", "reward.workers must be 0 or more"),
        ("experiment=grpo reward.workers=2", "synchronous functions of reward.path"),
        ("experiment=grpo task.environment_workers=2 runner=local", "task.environment_workers needs runner=ray"),
        pytest.param(
            "experiment=cpo scale=smoke task.environment_workers=2", "use task.partner, which", marks=pytest.mark.slow
        ),
        pytest.param(
            "experiment=inspectcoder scale=smoke task.environment_workers=2", "use sampler", marks=pytest.mark.slow
        ),
        pytest.param(
            "experiment=format_adapter scale=smoke task.environment_workers=2", "in the driver", marks=pytest.mark.slow
        ),
    ],
)
def test_invalid_settings_are_refused_before_ray_starts(overrides, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(RayRunner, "reserve_resources", None)
    job = Job(compose.compose_config([*overrides.split(), "logger=none", f"run_dir={tmp_path}"]))
    with pytest.raises(TenfoldError, match=expected):
        job.execute(job.choose_directory())


def test_worker_counts_are_not_in_the_fingerprint():
    jobs = [
        Job(compose.compose_config(["experiment=grpo", *overrides]))
        for overrides in ([], ["task.environment_workers=2", "reward.workers=2"])
    ]
    assert jobs[0].fingerprint.settings == jobs[1].fingerprint.settings


def test_default_reward_falls_back_to_the_driver(questions):
    lock = threading.Lock()
    with store_object([lambda completions: [float(lock.locked())] * len(completions)]) as key:
        for runner, expected in [(RayRunner(), "cannot pickle '_thread.lock'"), (LocalRunner(), "needs runner=ray")]:
            transcripts, messages = grade_steps(questions, Reward(key), step_count=2, runner=runner)
            assert get_rewards(transcripts) == [0] * 8
            assert len(messages) == 1 and expected in messages[0]
            with pytest.raises(TenfoldError, match=expected):
                create_pools(questions, Reward(key, workers=1), runner)


def test_environment_that_holds_a_judge_is_refused():
    create_pools(pool_tasks.JudgedCounting(environment_workers=1))
    with pytest.raises(TenfoldError, match=r"use task\.judge"):
        create_pools(pool_tasks.JudgedCounting(environment_workers=1, passes_judge=True))


def test_blocked_thread_times_out_without_stalling_other_environments(tmp_path):
    task = pool_tasks.Counting(directory=str(tmp_path), faults={"0": "sleep"})
    problems = task.problems(Split.all)[:2]
    snapshot = TaskSnapshot(problems, {})
    handler = ThreadedEnvironmentHandler(snapshot.pickled_objects)
    operations = [Operation("create"), Operation("start"), Operation("step", "1"), Operation("step", "2")]

    async def list_results_by_completion():
        calls = [
            asyncio.create_task(handler(EnvironmentRequest(index, index, operations, pickled_problem, 0.5)))
            for index, pickled_problem in enumerate(map(snapshot.pickle_problem, problems))
        ]
        return [await call for call in asyncio.as_completed(calls)]

    finished, blocked = asyncio.run(list_results_by_completion())
    assert finished.error is None and len(finished.pickled_observations) == 4
    assert isinstance(blocked.error, CallTimeoutError) and pool_tasks.__file__ in str(blocked.error)


def test_closing_an_environment_ends_its_threads(tmp_path):
    problem = pool_tasks.Counting(directory=str(tmp_path)).problems(Split.all)[1]
    snapshot, previous_threads = TaskSnapshot([problem], {}), set(threading.enumerate())
    handler = ThreadedEnvironmentHandler(snapshot.pickled_objects)

    def send_operation(name):
        asyncio.run(handler(EnvironmentRequest(0, 0, [Operation(name)], snapshot.pickle_problem(problem), 600)))

    send_operation("create")
    threads = set(threading.enumerate()) - previous_threads
    send_operation("close")
    for thread in threads:
        thread.join(10)
    assert threads and not any(thread.is_alive() for thread in threads)


TRL_REWARD = """
    import asyncio, os, signal

    def reward(completions, answer, trainer_state, log_metric, log_extra, **_):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # raises off the main thread
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        asyncio.run(asyncio.sleep(0))
        log_metric("batch_size", len(completions))
        log_extra("expected", answer)
        if "2" in answer:
            raise KeyError("no such answer")
        return [None if value == "1" else int(value) + trainer_state.max_steps for value in answer]
"""
VERL_REWARD = """
    import sys, time

    def compute_score(solution_str, ground_truth):
        if ground_truth == "1":
            time.sleep(600)
        if ground_truth == "2":
            sys.exit(3)
        return {"score": int(ground_truth), "length": len(solution_str)}
"""


@pytest.mark.slow
@pytest.mark.usefixtures("ray_connection")
class TestRewardWorkers:
    @pytest.mark.parametrize(
        ("source", "expected"),
        [
            (TRL_REWARD, [10, None, None, 13]),
            (VERL_REWARD, [0, None, None, 3]),
            ("def reward(completions): return [1]", [None] * 4),
        ],
        ids=["trl", "verl", "wrong_count"],
    )
    def test_results_and_errors_match_the_driver(self, questions, source, expected):
        in_driver, _ = grade_steps(questions, create_reward(questions, source, timeout_seconds=1))
        in_workers, _ = grade_steps(questions, create_reward(questions, source, timeout_seconds=1, workers=2))
        assert in_workers == in_driver
        assert get_rewards(in_workers) == expected

    @pytest.mark.parametrize("parameter", ["completions", "solution_str"])
    def test_blocking_calls_overlap_by_default(self, questions, parameter):
        source = f"""
            import glob, os, time

            def reward({parameter}):
                open(f"{{os.getpid()}}.pid", "w").close()
                while len(glob.glob("*.pid")) < 3:
                    time.sleep(0.01)
                return {"[os.getpid()] * 4" if parameter == "completions" else "os.getpid()"}
        """
        transcripts, _ = grade_steps(questions, create_reward(questions, source, timeout_seconds=60), step_count=3)
        process_ids = set(get_rewards(transcripts))
        assert len(process_ids - {None, os.getpid()}) == len(process_ids) == 3
        assert not psutil.wait_procs(
            [psutil.Process(int(pid)) for pid in process_ids if psutil.pid_exists(int(pid))], 20
        )[1]

    def test_dead_and_hung_workers_are_replaced(self, questions, monkeypatch):
        monkeypatch.setattr(pool, "KILL_GRACE_SECONDS", 0.5)
        source = """
            import os, signal, time

            def compute_score(solution_str, ground_truth):
                if ground_truth == "0" and not os.path.exists("killed"):
                    open("killed", "w").close()
                    os.kill(os.getpid(), signal.SIGTERM)
                    time.sleep(1)
                if ground_truth == "1":
                    os._exit(1)
                if ground_truth == "2":
                    os.kill(os.getpid(), signal.SIGSTOP)
                return 1
        """
        transcripts, messages = grade_steps(questions, create_reward(questions, source, timeout_seconds=2, workers=1))
        assert get_rewards(transcripts) == [1, None, None, 1]
        assert "a crash of its process, in 3 attempts" in transcripts[1]["turns"][0]["notes"]["error"]
        assert "timed out after reward.timeout_seconds=2" in transcripts[2]["turns"][0]["notes"]["error"]
        assert len(messages) == 5

    def test_import_failure_in_a_worker_ends_the_run(self, questions):
        source = f"import os\nassert os.getpid() == {os.getpid()}\ndef reward(completions): ..."
        with pytest.raises(PersistentFailureError, match=r"could not start.*line 2 of .*reward\.workers=0"):
            grade_steps(questions, create_reward(questions, source, workers=1))

    def test_stop_request_interrupts_a_call(self, questions):
        def raise_stopped():
            raise StoppedError

        source = "import time\ndef reward(completions): time.sleep(600)"
        with stop_check.set(raise_stopped), pytest.raises(StoppedError):
            grade_steps(questions, create_reward(questions, source, workers=1))

    @pytest.mark.parametrize("is_in_memory", [False, True])
    def test_opened_files_reach_the_fingerprint(self, questions, tmp_path, monkeypatch, is_in_memory):
        monkeypatch.setenv("TABLE_NAME", "table")
        (tmp_path / "table.txt").write_text("5")
        (tmp_path / "responses.json").write_text(json.dumps([{"response": "a"}] * 4))
        source = f"""
            import os

            def reward(completions):
                assert os.getpid() != {os.getpid()}
                open("output" + str(len(completions)), "w").close()
                return [int(open(os.environ["TABLE_NAME"] + ".txt").read())] * len(completions)
        """
        overrides = {"task.path": questions.path, "responses": "responses.json", "reward.workers": 1, "logger": "none"}
        namespace = {}
        if is_in_memory:
            exec(dedent(source), namespace)
        else:
            overrides["reward.path"] = create_reward(questions, source).path
        result = tenfold.run_experiment("score", overrides=overrides, reward=namespace.get("reward"))
        assert result.summary["score"] == 5
        opened_files = json.loads((result.run_dir / "run.json").read_text())["fingerprint"]["opened_files"]
        assert list(opened_files) == ["table.txt"]


@pytest.mark.slow
@pytest.mark.usefixtures("ray_connection")
class TestEnvironmentWorkers:
    @pytest.fixture
    def create_task(self, tmp_path):
        return partial(pool_tasks.Counting, directory=str(tmp_path))

    def test_results_and_errors_match_the_driver(self, create_task, tmp_path):
        settings = {"faults": {"1": "raise", "2": "sleep", "3": "await", "4": "loop"}, "timeout_seconds": 2}
        in_driver, _ = run_episodes(create_task(**settings))
        (tmp_path / "closed").unlink()
        in_workers, messages = run_episodes(create_task(**settings, environment_workers=2))
        assert summarize_episodes(in_workers) == summarize_episodes(in_driver)
        assert [len(episode.turns) for episode in in_workers] == [3, 2, 2, 2, 2, 3]
        closed = dict(line.split() for line in (tmp_path / "closed").read_text().splitlines())
        assert sorted(closed) == list("012345") and len(set(closed.values()) - {str(os.getpid())}) == 2
        assert not messages

    def test_blocking_steps_overlap_in_one_worker(self, create_task):
        faults = {str(index): "barrier" for index in range(200)}
        episodes, _ = run_episodes(
            create_task(problem_count=200, faults=faults, environment_workers=1, timeout_seconds=60)
        )
        assert {episode.turns[-1].notes.get("error") for episode in episodes} == {None}

    def test_episodes_are_replayed_after_a_worker_dies(self, create_task):
        expected, _ = run_episodes(create_task())
        episodes, messages = run_episodes(create_task(faults={"2": "exit_once"}, environment_workers=1))
        assert summarize_episodes(episodes) == summarize_episodes(expected)
        assert messages == ["One of task.environment_workers died. Starting a replacement."]

    def test_nondeterministic_episodes_are_rerun(self, create_task):
        episodes, _ = run_episodes(create_task(faults={"2": "exit_once"}, shows_process_id=True, environment_workers=1))
        for episode in episodes:
            assert len(episode.turns) == 3 and "environment_error" not in episode.metrics
            assert len({turn.messages[0]["content"] for turn in episode.turns}) == 1

    @pytest.mark.parametrize(("fault", "expected_error"), [("exit", "a crash of its process"), ("regex", "timed out")])
    def test_only_the_episode_that_breaks_its_worker_fails(self, create_task, monkeypatch, fault, expected_error):
        monkeypatch.setattr(pool, "KILL_GRACE_SECONDS", 1)
        expected, _ = run_episodes(create_task())
        episodes, _ = run_episodes(create_task(faults={"0": fault}, environment_workers=1, timeout_seconds=2))
        assert summarize_episodes(episodes[1:]) == summarize_episodes(expected[1:])
        assert expected_error in episodes[0].turns[-1].notes["error"]

    def test_forks_are_independent_replayed_and_released(self, create_task):
        task = create_task(environment_workers=1, counts_instances=True)
        problem = task.problems(Split.all)[0]

        async def step_fork(parent, reply):
            child = await call_environment(problem, "fork", parent.fork)
            await step_environment(problem, child, Turn([], reply, "end", 1))
            return child

        async def count_instances():
            gc.collect()
            return int((await (await create_environment(problem)).start()).metrics["instance_count"])

        async def build_tree():
            root = await create_environment(problem)
            process_id = int((await root.start()).metrics["process_id"])
            first, second = await step_fork(root, "1"), await step_fork(root, "20")
            psutil.Process(process_id).kill()
            leaves = [await step_fork(first, "300"), await step_fork(second, "4000"), await step_fork(root, "5")]
            assert [node.state for node in (root, first, second, *leaves)] == [0, 1, 20, 301, 4020, 5]

        with start_environments(task):
            run_coroutine(build_tree())
            deadline = time.monotonic() + 30
            while run_coroutine(count_instances()) > 1:
                assert time.monotonic() < deadline

    def test_judge_in_a_step_ends_the_run(self, tmp_path):
        task = pool_tasks.JudgedCounting(directory=str(tmp_path), faults={"0": "judge"}, environment_workers=1)
        with pytest.raises(PersistentFailureError, match=r"use task\.judge"):
            run_episodes(task)
