"""One file for each task: its generator, its models and budget, and how its results are shown."""

from benchmarks.papers.tasks import a5, addition, code, flipflop, nback, parity

_MAIN = [task.EXPERIMENT for task in (parity, flipflop, code, a5, nback, addition)]
_FURTHER = [a5.WHOLE_GROUP, a5.BACKENDS, addition.LONG]

EXPERIMENTS = {experiment.name: experiment for experiment in (*_MAIN, *_FURTHER)}
