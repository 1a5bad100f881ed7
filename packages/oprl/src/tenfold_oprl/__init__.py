"""OPRL: Online Process Reward Learning (arXiv 2509.19199)."""

from tenfold.config import register
from tenfold_oprl import ablations
from tenfold_oprl.advantage import ProcessAdvantage
from tenfold_oprl.baselines.gigpo import GiGPO
from tenfold_oprl.baselines.ppo import CriticAdvantage
from tenfold_oprl.baselines.prime import PRIME
from tenfold_oprl.sokoban.task import Sokoban
from tenfold_oprl.sotopia.task import Sotopia
from tenfold_oprl.webshop.task import WebShop

register("advantage", "oprl", ProcessAdvantage)
register("advantage", "environment_steps", ablations.EnvironmentStepAdvantage)
register("advantage", "oprl_merged", ablations.MergedRewardAdvantage)
register("advantage", "oprl_tokens", ablations.TokenLevelAdvantage)
register("advantage", "gigpo", GiGPO)
register("advantage", "prime", PRIME)
register("advantage", "ppo", CriticAdvantage)

register("task", "sokoban", Sokoban)
register("task", "webshop", WebShop)
register("task", "sotopia", Sotopia)
