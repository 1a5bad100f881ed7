"""MeRF: Motivation-enhanced Reinforcement Finetuning (arXiv 2506.18485)."""

from tenfold.config import register
from tenfold_merf.knights.task import KnightsKnaves
from tenfold_merf.motivation import MotivatedProblems

register("problems", "merf", MotivatedProblems)
register("task", "knights_knaves", KnightsKnaves)
