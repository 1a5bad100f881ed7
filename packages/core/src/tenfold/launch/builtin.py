"""The core's classes, as options of Hydra's config groups."""

from tenfold.config import register
from tenfold.distributed.local_runner import LocalRunner
from tenfold.distributed.ray_runner import RayRunner
from tenfold.experiments.eval import EvalExperiment
from tenfold.experiments.rl import RLExperiment
from tenfold.experiments.score import ScoreExperiment
from tenfold.rl import estimators
from tenfold.rl.advantage import Advantage
from tenfold.rl.demonstrations import Demonstrations
from tenfold.rl.loss import Loss
from tenfold.rl.losses.likelihood import Likelihood
from tenfold.rl.problems import Problems
from tenfold.rl.reward import Reward
from tenfold.rl.rollout import Rollout
from tenfold.sampling.openai import OpenAISampler
from tenfold.sampling.torch import TorchSampler
from tenfold.sampling.vllm import VllmSampler
from tenfold.tasks.arithmetic import Arithmetic
from tenfold.tasks.code import CodeTask
from tenfold.tasks.prediction import PredictionTask
from tenfold.tasks.qa import QuestionTask
from tenfold.tasks.suite import Suite

register("schema", "rl", RLExperiment)
register("schema", "eval", EvalExperiment)
register("schema", "score", ScoreExperiment)

register("runner", "ray", RayRunner)
register("runner", "local", LocalRunner)

register("sampler", "torch", TorchSampler)
register("sampler", "vllm", VllmSampler)
register("sampler", "openai", OpenAISampler)

register("task", "qa", QuestionTask)
register("task", "arithmetic", Arithmetic)
register("task", "code", CodeTask)
register("task", "prediction", PredictionTask)
register("task", "suite", Suite)

register("problems", "shuffled", Problems)
register("rollout", "independent", Rollout)
register("rollout", "demonstrations", Demonstrations)
register("reward", "graded", Reward)
register("advantage", "outcome", Advantage)
register("loss", "clipped", Loss)
register("loss", "likelihood", Likelihood)

register("estimator", "grpo", estimators.GRPO)
register("estimator", "group_mean", estimators.GroupMean)
register("estimator", "rloo", estimators.RLOO)
register("estimator", "reinforce_plus_plus", estimators.ReinforcePlusPlus)
