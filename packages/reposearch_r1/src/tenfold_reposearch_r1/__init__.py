"""RepoSearch-R1 and RepoQA-Agent (arXiv 2510.26287)."""

from tenfold.config import register
from tenfold_reposearch_r1.ask import AskExperiment
from tenfold_reposearch_r1.demo.lookups import LookupsTask
from tenfold_reposearch_r1.rollout import TreeSearch
from tenfold_reposearch_r1.task import RepoQATask

register("schema", "ask", AskExperiment)
register("task", "repo_qa", RepoQATask)
register("task", "lookups", LookupsTask)
register("rollout", "tree_search", TreeSearch)
