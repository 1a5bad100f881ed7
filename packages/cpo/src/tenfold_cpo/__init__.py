"""CPO: Comparative Policy Optimization, and CharacterArena (arXiv 2508.09074)."""

from tenfold.config import register
from tenfold_cpo.baselines import DPOAdvantage, RFTAdvantage
from tenfold_cpo.character_bench import CharacterBench
from tenfold_cpo.character_eval import CharacterEval
from tenfold_cpo.experiments import CPO, Arena
from tenfold_cpo.judge_check import JudgeCheck
from tenfold_cpo.reward import ComparativeReward, SampleWiseReward
from tenfold_cpo.role_play import RolePlay
from tenfold_cpo.rollout import MidConversationRollout

register("schema", "cpo", CPO)
register("schema", "arena", Arena)
register("schema", "judge_check", JudgeCheck)
register("task", "role_play", RolePlay)
register("task", "character_eval", CharacterEval)
register("task", "character_bench", CharacterBench)
register("rollout", "mid_conversation", MidConversationRollout)
register("reward", "comparative", ComparativeReward)
register("reward", "sample_wise", SampleWiseReward)
register("advantage", "rft", RFTAdvantage)
register("advantage", "dpo", DPOAdvantage)
