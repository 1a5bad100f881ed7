"""Format-Adapter (arXiv 2506.23133), in part a reconstruction."""

from tenfold.config import register
from tenfold_format_adapter.demo.word_problems import WordProblemsTask
from tenfold_format_adapter.experiment import FormatAdapterExperiment

register("schema", "format_adapter", FormatAdapterExperiment)
register("task", "stories", WordProblemsTask)
