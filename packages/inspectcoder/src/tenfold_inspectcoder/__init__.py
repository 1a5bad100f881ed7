"""InspectCoder: a model that repairs programs by driving a debugger (arXiv 2510.18327)."""

from tenfold.config import register
from tenfold_inspectcoder import baselines
from tenfold_inspectcoder.demo.easy_bugs import EasyBugsTask
from tenfold_inspectcoder.experiment import RepairExperiment, RepairSetExperiment
from tenfold_inspectcoder.guided import GuidedInspector
from tenfold_inspectcoder.inspector import Inspector
from tenfold_inspectcoder.user_file import UserFileTask

register("schema", "inspectcoder", RepairExperiment)
register("schema", "repair_set", RepairSetExperiment)

register("task", "easy_bugs", EasyBugsTask)
register("task", "own_file", UserFileTask)

register("repair", "inspector", Inspector)
register("repair", "guided", GuidedInspector)
register("repair", "error_only", baselines.ErrorOnly)
register("repair", "explain", baselines.Explain)
register("repair", "block_trace", baselines.BlockTrace)
