"""Saber: adaptive, backtracking sampling for masked diffusion language models (arXiv 2510.18165).

As a library, use `tenfold_saber.denoiser.Denoiser`, `tenfold_saber.decoding.decode` and the decoders.
"""

from tenfold.config import register
from tenfold_saber import baselines, saber
from tenfold_saber.demo.list_programs import ListProgramsTask
from tenfold_saber.experiment import DecodingExperiment

register("schema", "saber", DecodingExperiment)
register("task", "list_programs", ListProgramsTask)
register("decoder", "saber", saber.Saber)
register("decoder", "saber_paper", saber.PaperSaber)
register("decoder", "saber_dream", saber.DreamSaber)
register("decoder", "schedule", baselines.Schedule)
register("decoder", "fast_threshold", baselines.Threshold)
register("decoder", "fast_factor", baselines.Factor)
