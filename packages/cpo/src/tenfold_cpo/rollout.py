"""CPO's rollout: the policy first converses with the partner, and a group is then sampled for the last turn."""

from dataclasses import dataclass, replace

from tenfold.episode import Group, Problem
from tenfold.rl.rollout import Rollout
from tenfold.tasks.episode_runner import run_episode
from tenfold.utils.errors import require
from tenfold.utils.seeds import derive_seed
from tenfold_cpo.conversation import ConversationEnvironment
from tenfold_cpo.role_play import RolePlay


@dataclass
class MidConversationRollout(Rollout):
    """Samples each group after a shared conversation prefix of random length, which is not trained on."""

    exchanges: int = 7  # the prefix's number of exchanges is uniform from 0 to this

    def check(self) -> None:
        require(self.exchanges >= 0, "rollout.exchanges must be 0 or more.")
        require(
            isinstance(self.context.task, RolePlay),
            "rollout=mid_conversation needs a role-play task. For any other, set rollout=independent.",
        )

    async def sample_group(self, problem: Problem, seed: int) -> Group:
        config, task = self.context.config, self.context.task
        assert isinstance(task, RolePlay)
        if exchange_count := derive_seed(seed, "exchanges") % (self.exchanges + 1):
            conversation = ConversationEnvironment(problem.data, task.partner, exchange_count + 1)
            await run_episode(
                problem,
                self.context.sampler,
                config.sampling,
                derive_seed(seed, "history"),
                conversation,
                exchange_count,
            )
            # Drop a final reply that the partner could not answer, so that the dialogue ends with the partner.
            dialogue = conversation.role.dialogue
            utterance_count = (len(dialogue) - 1) // 2 * 2 + 1
            problem = replace(problem, data=replace(conversation.role, dialogue=dialogue[:utterance_count]))
        return await super().sample_group(problem, seed)
