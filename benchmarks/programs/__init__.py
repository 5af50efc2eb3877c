"""Whole jobs as users write them, each with the block loop of an expert."""

from benchmarks.programs import further, main
from benchmarks.programs.job import Job

JOBS: dict[str, Job] = {job.name: job for job in (*main.JOBS, *further.JOBS)}

__all__ = ["JOBS", "Job"]
