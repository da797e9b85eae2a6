"""Training several small models side by side, in a way that can stop and go on.

One small model leaves a GPU idle, both between its launches and within them. So each model's step is
replayed as a CUDA graph, on a stream of its own, and the card overlaps the streams.
"""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness.results import Record, environment
from benchmarks.papers.experiment import Run, Variant, generator
from benchmarks.papers.scoring import mean_loss, score, storable
from seqmix.models.generation import capture
from seqmix.models.storage import flush
from seqmix.training.loop import autocast, lr_factor, make_optimizer

ROUND = 50  # steps whose batches are drawn at once; the host waits for the device only between rounds
_EAGER_STEPS = 3  # before a capture: they load the kernels and make the optimiser's state
_SECONDS_BETWEEN_SAVES = 30
_CURVE_POINTS = 20


@dataclass(frozen=True)
class Session:
    """How runs are carried out. `deadline` is on the clock of `time.time`."""

    device: torch.device
    backend: str
    graphs: bool
    checkpoints: Path
    deadline: float = float("inf")


class Trainer:
    """One run, from its checkpoint if it has one. Batches and rates follow from the step's number."""

    def __init__(self, run: Run, session: Session) -> None:
        self.run, self.session = run, session
        self.path = session.checkpoints / (re.sub(r"[^\w.]+", "-", run.name) + ".pt")
        is_cuda = session.device.type == "cuda"
        self._stream = torch.cuda.Stream(session.device) if is_cuda else None
        self._graph: torch.cuda.CUDAGraph | None = None
        with self._own_stream():
            torch.manual_seed(run.seed)
            self.model = run.variant.build(session.backend).to(session.device)
            self.optimizer = make_optimizer(self.model, run.rate, fused=True)
            self.step, self.losses = 0, []
            if self.path.exists():
                saved = torch.load(self.path, map_location=session.device)
                self.model.load_state_dict(saved["model"])
                self.optimizer.load_state_dict(saved["optimizer"])
                self.step, self.losses = saved["step"], saved["losses"]
            self._first_step = self.step
            # A graph reads and writes fixed addresses, so the rate, the loss and the batch each have one.
            self._rate, self._loss = (torch.zeros((), device=session.device) for _ in range(2))
            self._batch: Tensor | None = None
            for group in self.optimizer.param_groups:
                group.update(lr=self._rate, capturable=is_cuda)

    @property
    def is_done(self) -> bool:
        return self.step == self.run.steps

    def start_round(self) -> None:
        run = self.run
        self._count = min(ROUND, run.steps - self.step)
        with self._own_stream():
            source = generator(self.session.device, f"training {run.seed} {self.step}")
            rows = torch.stack(run.variant.draw(self._count * run.batch_size, source, self.step / run.steps))
            self._batches = rows.split(run.batch_size, dim=1)
            if self._batch is None:
                self._batch = self._batches[0].contiguous().clone()
            self._loss.zero_()

    def advance(self) -> None:
        """Queue the next step, if there is one."""
        if self.is_done:
            return
        with self._own_stream():
            self._batch.copy_(self._batches[self.step % ROUND])
            self._rate.fill_(self.run.rate * lr_factor(self.step, self.run.steps))
            if self._stream is None:  # A random layer's draws then survive a stop, and other runs beside it.
                torch.default_generator.manual_seed(self.run.seed * self.run.steps + self.step)
            if self.session.graphs and self.step == self._first_step + _EAGER_STEPS:
                self._graph = torch.cuda.CUDAGraph()
                with capture(self._graph, self._stream):  # this runs nothing
                    self._update()
            if self._graph is None:
                self._update()
            else:
                self._graph.replay()
        self.step += 1

    def end_round(self) -> None:
        with self._own_stream():
            self.losses.append(self._loss.item() / self._count)

    def save(self) -> None:
        """Replace the checkpoint in one step. Only between rounds."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(f".{os.getpid()}.tmp")
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save({**state, "step": self.step, "losses": self.losses}, draft)
        flush(draft)
        draft.replace(self.path)

    def record(self) -> Record:
        """The raw figures of the finished run."""
        run, device = self.run, self.session.device
        tests = run.variant.tests if run.is_tested else {}
        stride = -(-len(self.losses) // _CURVE_POINTS)
        if self._stream is not None:
            self._stream.synchronize()
        model = partial(run.variant.logits, self.model.eval())
        validation = score(model, run.variant.validation, "validation", device, run.variant.taught)
        return {
            **environment(device),
            "parameters": sum(parameter.numel() for parameter in self.model.parameters()),
            "training_loss": [
                storable(fmean(self.losses[i : i + stride])) for i in range(0, len(self.losses), stride)
            ],
            "validation_loss": storable(mean_loss(validation)),
            "tests": {name: score(model, test, f"test {name}", device) for name, test in tests.items()},
        }

    def _update(self) -> None:
        loss = _loss(self.run.variant, self.model, *self._batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._loss += loss.detach()

    def _own_stream(self) -> torch.cuda.StreamContext:
        return torch.cuda.stream(self._stream)


def train(runs: Sequence[Run], session: Session) -> dict[str, Record]:
    """Train `runs` until they end or the deadline passes, and return the records of those that ended."""
    if time.time() >= session.deadline:
        return {}
    trainers = [Trainer(run, session) for run in runs]
    active, last_save = [trainer for trainer in trainers if not trainer.is_done], time.time()
    while active:
        for trainer in active:
            trainer.start_round()
        for _ in range(ROUND):
            for trainer in active:
                trainer.advance()
        for trainer in active:
            trainer.end_round()
        is_late = time.time() >= session.deadline
        is_due = is_late or time.time() - last_save > _SECONDS_BETWEEN_SAVES
        for trainer in active:
            if is_due or trainer.is_done:
                trainer.save()
        if is_due:
            last_save = time.time()
        active = [trainer for trainer in active if not trainer.is_done and not is_late]
    return {trainer.run.name: trainer.record() for trainer in trainers if trainer.is_done}


def reach_kernels(variant: Variant, backend: str, device: torch.device) -> None:
    """Call what training and scoring `variant` will, so that its kernels can be compiled beforehand."""
    model = variant.build(backend).to(device)
    batch = variant.training(2, generator(device, "warm-up"))
    _loss(variant, model, *batch).backward()
    with torch.no_grad():
        _loss(variant, model, *batch)


def _loss(variant: Variant, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    with autocast(inputs.device):
        logits = variant.logits(model, inputs)
    return F.cross_entropy(logits.flatten(0, 1).float(), variant.taught(logits, targets).flatten())
