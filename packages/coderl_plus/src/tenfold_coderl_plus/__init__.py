"""CodeRL+: execution semantics alignment (arXiv 2510.18471)."""

from tenfold.config import register
from tenfold_coderl_plus.demo.scripts import Scripts
from tenfold_coderl_plus.mixture import Mixture
from tenfold_coderl_plus.probe import Probe

register("problems", "coderl_plus", Mixture)
register("task", "scripts", Scripts)
register("schema", "probe", Probe)
