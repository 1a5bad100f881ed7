"""The hardware resources available to this process."""

import os

import psutil


def count_usable_cpus() -> int:
    """Count the physical cores within the affinity mask and the Slurm allocation. Hyperthreading slows torch."""
    affinity_count = os.process_cpu_count() or 1
    slurm_count = int(os.environ.get("SLURM_CPUS_PER_TASK") or affinity_count)
    return min(affinity_count, slurm_count, psutil.cpu_count(logical=False) or affinity_count)
