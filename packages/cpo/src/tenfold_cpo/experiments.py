"""`experiment=cpo`, which ends with a match against its starting model, and `experiment=arena`."""

from dataclasses import dataclass, field, fields
from typing import Any

from omegaconf import MISSING, OmegaConf

from tenfold.agents.agent import Agent
from tenfold.distributed.base import Placement
from tenfold.evaluation.results import compute_sample_fractions
from tenfold.experiments.base import Experiment
from tenfold.experiments.rl import RLExperiment
from tenfold.run.run import Run
from tenfold.tasks.base import Split
from tenfold.utils.config_keys import describe_unknown_key
from tenfold.utils.errors import require
from tenfold.utils.statistics import compute_mean_interval
from tenfold_cpo.arena import ArenaConfig, Tournament
from tenfold_cpo.role_play import RolePlay

TRAINED_NAME, RIVAL_NAME = "trained", "start"


@dataclass
class FinalMatchConfig(ArenaConfig):
    """The match between the trained policy and the initial model."""

    rival: Agent = field(default_factory=Agent)  # the opponent; the policy uses its sampling settings too


@dataclass
class CPO(RLExperiment):
    """An RL experiment that ends with a match against `arena.rival`."""

    arena: FinalMatchConfig = field(default_factory=FinalMatchConfig)  # the final match

    def __post_init__(self) -> None:
        super().__post_init__()
        self.arena.rival.is_active = self.arena.judge.is_active = False
        require(
            not self.warm_start.steps,
            "The match against the starting model would credit a warm start to CPO. Run experiment=sft first, and give "
            "its final/ directory as model.name.",
        )

    async def run(self, run: Run, placement: Placement) -> dict[str, Any]:
        summary = await super().run(run, placement)
        if not (self.eval.every and isinstance(self.task, RolePlay)):
            return summary
        rival = self.arena.rival
        rival.is_active = self.arena.judge.is_active = True
        trained = Agent(temperature=rival.temperature, max_tokens=rival.max_tokens)
        trained.sampler = self.sampler
        tournament = Tournament(self.arena, self.task, {TRAINED_NAME: trained, RIVAL_NAME: rival}, self.seed)
        arena_results = await tournament(self.task.problems(Split.test), self.agents, run, summary["steps"])
        match = arena_results.summarize_match(TRAINED_NAME, RIVAL_NAME)
        run.add_costs({f"arena_{name}": usage for name, usage in self.agents.pop_usage().items()}, summary["steps"])
        run.log_metrics(summary["steps"], {"arena/win_rate": match["win_rate"]})
        return summary | {"arena": match}


@dataclass
class Arena(Experiment):
    """Ranks the contestants. The score is the first contestant's mean win rate."""

    task: Any = MISSING  # a role-play task
    arena: ArenaConfig = field(default_factory=ArenaConfig)  # the tournament's settings
    # `Agent` keys by name; untyped, as Hydra's + cannot extend a typed mapping
    contestants: dict[str, Any] = field(default_factory=dict)
    examples: dict[str, Agent] = field(default_factory=dict)  # the default contestants

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, keys in self.contestants.items():
            require(isinstance(keys, dict), f"Give a contestant as +contestants.{name}.model=NAME.")
            valid_keys = [agent_field.name for agent_field in fields(Agent)]
            for key in keys:
                require(key in valid_keys, describe_unknown_key(f"contestants.{name}.{key}", valid_keys))
            self.contestants[name] = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Agent), keys))
        self.contestants, self.examples = self.contestants or self.examples, {}

    def prepare(self) -> None:
        require(isinstance(self.task, RolePlay), "The arena needs a role-play task, such as task=role_play.")
        for name, agent in self.contestants.items():
            require(agent.model, f"contestants.{name} needs a model.")
        require(
            len(self.contestants) >= 2, "The arena needs two models. Add one with +contestants.NAME.model=DIRECTORY."
        )
        require(self.task.partner.model, "The arena needs a simulated user: set task.partner.model.")
        (self.arena.judge if self.arena.judge.model else self.task.judge).require_model()
        self.problems = self.task.problems(Split.all)

    async def run(self, run: Run, placement: Placement) -> dict[str, Any]:
        self.agents.start(run, placement)
        with run.track_costs(self.agents.pop_usage):
            tournament = Tournament(self.arena, self.task, self.contestants, self.seed)
            arena_results = await tournament(self.problems, self.agents, run)
        first_scores = {
            scene: outcomes[0]["score"]
            for scene, outcomes in arena_results.outcomes.items()
            if outcomes[0]["score"] is not None
        }
        name, rival, *others = self.contestants
        if others:
            interval = compute_mean_interval(list(first_scores.values()))
        else:
            interval = arena_results.summarize_match(name, rival)["interval"]
        run.log_message(f"The score is the mean win rate of {name}, the first contestant.")
        results = {
            **compute_sample_fractions([outcome for scene in arena_results.outcomes.values() for outcome in scene]),
            "ranking": arena_results.ranking,
            "matrix": arena_results.matrix,
            "cost": run.get_costs() | {"tokens": arena_results.sum_metric("tokens")},
        }
        return {"score": arena_results.ranking[name], "score_interval": interval, "n": len(first_scores)} | results
