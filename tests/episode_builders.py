"""Builders of episodes, and of the pipeline that a stage needs to process them."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from tenfold.distributed.local_runner import LocalRunner
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.episode import Episode, Grade, Problem, Turn
from tenfold.experiments.rl import RLExperiment
from tenfold.rl.advantage import Advantage
from tenfold.rl.estimators import GRPO
from tenfold.rl.loss import Loss
from tenfold.rl.problems import Problems
from tenfold.rl.reward import Reward
from tenfold.rl.rollout import Rollout
from tenfold.sampling.torch import TorchSampler
from tenfold.tasks.base import Task
from tenfold.types.model import ModelConfig, Precision
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import SamplingParams


def make_turn(sample=None, **fields):
    sample = sample or TrainingSample([5], [6], SamplingParams())
    return Turn([{"role": "user", "content": "?"}], "", "end", len(sample.response), sample, **fields)


def make_episode(reward, turns=None, score=None):
    """A reward of None is unscored. By default a positive reward is a success."""
    grade = None if reward is None else Grade(float(reward > 0) if score is None else score, reward)
    return Episode(Problem("0", None, Task), turns or [make_turn()], grade)


def get_advantages(group):
    return [turn.advantage for episode in group for turn in episode.turns]


def create_pipeline(trainers=None, **settings):
    """Return the stages of a default RL experiment, ready to be called."""
    stages = {"problems": Problems(), "rollout": Rollout(), "reward": Reward(), "advantage": Advantage()}
    defaults = stages | {"sampler": TorchSampler(), "estimator": GRPO(), "loss": Loss()}
    pipeline = RLExperiment(**defaults | settings).pipeline
    pipeline.bind_stages(trainers or {})
    return pipeline


@contextmanager
def load_pipeline(model_directory, **settings):
    """As `create_pipeline`, with every declared model loaded in this process."""
    pipeline = create_pipeline(model=ModelConfig(model_directory, Precision.fp32), **settings)
    with LocalRunner(cpus=1).reserve_resources({}) as start_workers, start_workers() as placement:
        pipeline.bind_stages(
            {name: TrainWorkerGroup(placement, *spec) for name, spec in pipeline.get_model_specs().items()}
        )
        yield pipeline


def get_local_worker(trainer):
    """Return the `TrainWorker` of a group that runs in this process."""
    return trainer.ranks[0].apply(lambda worker: worker).result()


def record_gradients(trainer):
    """Return a list that receives the unclipped gradients, by parameter name, of each later optimizer step."""
    optimizer, recorded = get_local_worker(trainer).optimizer, []
    original_step = optimizer.step

    def record_step(loss):
        recorded.append({name: weight.grad.cpu().clone() for name, weight in optimizer.masters.items()})
        return original_step(loss)

    optimizer.step = record_step
    return recorded


class ScriptedTrainer:
    """Gives each sample the log-probs `get_logprobs(sample)`, and records the samples of each step."""

    def __init__(self, get_logprobs):
        self.get_logprobs, self.steps = get_logprobs, []

    def compute_logprobs(self, samples):
        return [SimpleNamespace(logprobs=np.array(self.get_logprobs(sample), dtype=float)) for sample in samples]

    def train_step(self, samples, objective):
        self.steps.append(samples)
        return SimpleNamespace(grad_norm=1.0)
