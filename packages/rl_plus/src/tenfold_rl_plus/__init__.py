"""RL-PLUS: hybrid-policy optimisation (arXiv 2508.00222)."""

from tenfold.config import register
from tenfold_rl_plus.demo.chains import Chains
from tenfold_rl_plus.loss import HybridLoss
from tenfold_rl_plus.rollout import ExpertRollout

register("rollout", "rl_plus", ExpertRollout)
register("loss", "rl_plus", HybridLoss)
register("task", "chains", Chains)
