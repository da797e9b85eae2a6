"""One file for each task: its generator, its models and budget, and how its results are shown."""

from benchmarks.papers.tasks import a5, addition, code, flipflop, nback, parity

EXPERIMENTS = {
    task.EXPERIMENT.name: task.EXPERIMENT for task in (parity, flipflop, code, a5, nback, addition)
}
