"""All models that generate text in a run: the policy, and the agents in its config."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from tenfold.agents.agent import Agent
from tenfold.agents.judge import Judge
from tenfold.agents.verdicts import VerdictCache
from tenfold.distributed.base import Placement, ReplicaSpec
from tenfold.run.run import Run
from tenfold.sampling.base import Sampler
from tenfold.types.model import ModelConfig
from tenfold.utils.errors import require


def find_agents(node: Any, key: str = "") -> Iterator[tuple[str, Agent]]:
    """Yield each agent in a tree of dataclasses and dicts, with its dotted key."""
    if isinstance(node, Agent):
        yield key, node
    elif isinstance(node, dict) or is_dataclass(node):
        children = node if isinstance(node, dict) else {field.name: getattr(node, field.name) for field in fields(node)}
        for name, child in children.items():
            yield from find_agents(child, f"{key}.{name}".lstrip("."))


class AgentRegistry:
    """Finds the agents in `config`, and assigns each a sampler: the policy's if the agent has no `model`."""

    def __init__(self, config: Any, policy: Sampler | None) -> None:
        self.policy = policy
        self.agents_by_key = dict(find_agents(config))
        self.judges = [agent for agent in self.agents_by_key.values() if isinstance(agent, Judge)]
        self.auxiliary_samplers: dict[Sampler, ModelConfig] = {}  # the samplers other than the policy's
        samplers_by_key: dict[str, Sampler] = {}
        for key, agent in self.agents_by_key.items():
            agent.key = key
            require(agent.model or not agent.base_url, f"{key}.base_url needs {key}.model, its name at the endpoint.")
            if agent.model:
                if agent.sampler_key not in samplers_by_key:
                    samplers_by_key[agent.sampler_key] = agent.create_sampler()
                    self.auxiliary_samplers[samplers_by_key[agent.sampler_key]] = agent.create_model_config()
                agent.sampler = samplers_by_key[agent.sampler_key]
            elif policy:
                agent.sampler = policy

    @property
    def samplers(self) -> list[Sampler]:
        return [*filter(None, [self.policy]), *self.auxiliary_samplers]

    def get_model_configs(self) -> dict[str, ModelConfig]:
        """Return the agents' models that need local weights, by sampler role."""
        return {sampler.role: model for sampler, model in self.auxiliary_samplers.items() if sampler.needs_weights}

    def plan_replicas(self, worker_count: int) -> dict[str, ReplicaSpec]:
        """Return the additional processes of every sampler, by role."""
        return {sampler.role: spec for sampler in self.samplers if (spec := sampler.plan_replicas(worker_count))}

    def start(self, run: Run, placement: Placement) -> None:
        """Start the agents' samplers. Call it after creating the trainers, so that their models are sharded too."""
        for sampler, model in self.auxiliary_samplers.items():
            sampler.start(model, placement, None)
        for sampler in self.auxiliary_samplers:
            sampler.log_description(partial(_log_with_role, run, sampler.role))
        cache = VerdictCache(run.directory)
        for judge in self.judges:
            judge.verdict_cache = cache

    @asynccontextmanager
    async def generation_session(self, policy: bool = True) -> AsyncIterator[None]:
        """Enter a generation phase for the active agents and, if `policy`, for the policy."""
        async with AsyncExitStack() as stack:
            for cache in {judge.verdict_cache for judge in self.judges}:
                stack.enter_context(cache.save_on_exit())
            active_samplers = [
                agent.sampler for agent in self.agents_by_key.values() if agent.model and agent.is_active
            ]
            for sampler in self.samplers:
                if sampler in active_samplers or (policy and sampler is self.policy):
                    await stack.enter_async_context(sampler.generation_session())
            yield

    def pop_usage(self) -> dict[str, int]:
        """Return the agents' call and token counts since the last call."""
        counts: Counter[str] = Counter()
        for judge in self.judges:
            counts.update(judge.pop_counts())
        judge_samplers = {judge.sampler for judge in self.judges if judge.model}
        for sampler in self.auxiliary_samplers.keys() - judge_samplers:
            counts["agent_tokens"] += sampler.generated_token_count
            sampler.generated_token_count = 0
        return dict(counts)


def _log_with_role(run: Run, role: str, message: str) -> None:
    run.log_message(f"{role}: {message}")
