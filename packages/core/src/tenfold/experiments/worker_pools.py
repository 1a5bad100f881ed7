"""Validates `reward.workers` and `task.environment_workers` before any model loads, and starts their pools."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from tenfold.agents.judge import Judge
from tenfold.distributed.pool import ExclusivePool, PoolSpec
from tenfold.episode import Problem
from tenfold.experiments.base import Experiment
from tenfold.rl.reward import Reward
from tenfold.rl.reward_workers import pickle_reward_handler
from tenfold.tasks.environment_pool import EnvironmentPool
from tenfold.tasks.task_snapshot import TaskSnapshot, describe_driver_dependency
from tenfold.utils.errors import TenfoldError, require, summarize_error


class WorkerPools:
    """The pools of a prepared `experiment`. Construction raises `TenfoldError` if one cannot work."""

    def __init__(self, experiment: Experiment, log_message: Callable[[str], None]) -> None:
        self._experiment, self._log_message = experiment, log_message
        self._reward: Reward | None = getattr(experiment, "reward", None)
        self._reward_worker_count = self._environment_worker_count = 0
        if isinstance(self._reward, Reward):
            self._plan_reward_pool(self._reward)
        self._plan_environment_pool()

    @contextmanager
    def start(self) -> Iterator[EnvironmentPool | None]:
        """Start the processes without waiting for them, connect the reward to its pool, and yield the other pool."""
        with ExitStack() as stack:
            if self._reward_worker_count or self._environment_worker_count:
                start_process = stack.enter_context(self._experiment.runner.open_process_starter())
                create_spec = partial(PoolSpec, start_process=start_process, log_message=self._log_message)
            if self._reward and self._reward_worker_count:
                spec = create_spec("reward", self._pickled_reward_handler)
                self._reward.pool = ExclusivePool(spec, self._reward_worker_count)
            if self._environment_worker_count:
                yield EnvironmentPool(partial(create_spec, "task"), self._snapshot, self._environment_worker_count)
            else:
                yield None

    def _plan_reward_pool(self, reward: Reward) -> None:
        require(reward.workers is None or reward.workers >= 0, "reward.workers must be 0 or more.")
        step_count = self._experiment.concurrent_step_count
        worker_count = (step_count if step_count > 1 else 0) if reward.workers is None else reward.workers
        if not worker_count:
            return
        functions = [function for function in getattr(reward, "functions", []) if not function.is_async]
        if not (functions and reward.path):
            require(not reward.workers, "reward.workers runs the synchronous functions of reward.path. There are none.")
            return
        try:
            self._require_processes("reward.workers")
            with _explain_pickling_error("reward.workers", "the reward function"):
                self._pickled_reward_handler = pickle_reward_handler(reward.path, functions)
            self._reward_worker_count = worker_count
        except TenfoldError as error:
            if reward.workers:
                raise
            self._log_message(f"The reward runs in the driver process, and each call pauses the rollouts. {error}")

    def _plan_environment_pool(self) -> None:
        experiment = self._experiment
        default_count = getattr(getattr(experiment, "task", None), "environment_workers", 0)
        problems = experiment.list_episode_problems()
        counts = {default_count, *(getattr(problem.task, "environment_workers", 0) for problem in problems or [])}
        require(
            all(isinstance(count, int) and count >= 0 for count in counts),
            "task.environment_workers must be 0 or more.",
        )
        if not any(counts):
            return
        require(
            problems is not None,
            f"experiment={experiment.experiment} has no remote environments. Set task.environment_workers=0.",
        )
        self._require_processes("task.environment_workers")
        remote_problems = [problem for problem in problems or [] if default_count or problem.task.environment_workers]
        driver_objects = experiment.agents.agents_by_key | {"sampler": experiment.agents.policy}
        driver_objects = {key: value for key, value in driver_objects.items() if value}
        with _explain_pickling_error("task.environment_workers", "the task and its problems"):
            self._snapshot = TaskSnapshot(remote_problems, driver_objects)
        self._require_no_driver_objects(remote_problems)
        self._environment_worker_count = max(counts)

    def _require_processes(self, config_key: str) -> None:
        require(
            self._experiment.runner.can_start_processes,
            f"{config_key} needs runner=ray, as runner=local is one process. Change the runner, or set {config_key}=0.",
        )

    def _require_no_driver_objects(self, problems: list[Problem]) -> None:
        """A task may hold a judge for `grade`, which runs in the driver, if it does not pass it to its environments."""
        problem_per_task = {id(problem.task): problem for problem in problems}.values()
        for key in self._snapshot.omitted_keys:
            agent = self._experiment.agents.agents_by_key.get(key)
            require(
                isinstance(agent, Judge)
                and not any(_does_environment_hold(problem, agent) for problem in problem_per_task),
                describe_driver_dependency(key),
            )


def _does_environment_hold(problem: Problem, value: object) -> bool:
    with suppress(Exception):  # the run reports an environment that fails
        return any(attribute is value for attribute in vars(problem.task.environment(problem)).values())
    return False


@contextmanager
def _explain_pickling_error(config_key: str, description: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TenfoldError(
            f"{config_key} needs to pickle {description}: {summarize_error(error)}. "
            f"Create clients and locks on first use, or set {config_key}=0."
        ) from error
