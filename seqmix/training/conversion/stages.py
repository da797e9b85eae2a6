"""What each stage trains, and towards what.

match    the converted layers, each on its teacher's input      mean of |y - y_teacher|^2 / |y_teacher|^2
distil   the converted layers, within the whole student         KL(teacher || student) of the next token
train    every weight                                           the next token's loss
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.models import HybridLM
from seqmix.training import loop
from seqmix.training.conversion.student import split_parameters

# The new weights start from nothing, so they learn faster. Adam moves a projection's output in proportion to
# its width, so the factor falls beyond the width at which it was chosen.
_NEW_FACTOR, _NEW_FACTOR_WIDTH = 10, 576


@dataclass(frozen=True)
class Pair:
    """A teacher, and its student with the indices of the converted layers."""

    teacher: HybridLM
    student: HybridLM
    layers: Sequence[int]

    def begin(self, plan: loop.Plan) -> torch.optim.AdamW:
        """Freeze all that the stage leaves alone, and return an optimiser for the rest."""
        fused = self.student.lm_head.weight.device.type in ("cpu", "cuda")
        self.student.requires_grad_(plan.name == "train")
        if plan.name == "train":
            return loop.make_optimizer(self.student, plan.lr, fused)
        copied, new = split_parameters(self.student, self.layers)
        for parameter in (*copied, *new):
            parameter.requires_grad_()
        factor = _NEW_FACTOR * min(1, _NEW_FACTOR_WIDTH / self.student.config.hidden_size)
        # No weight decay: it would pull the copies away from the teacher's weights.
        return loop.adamw([{"params": copied}, {"params": new, "lr_scale": max(factor, 1)}], plan.lr, fused)

    def objective(self, stage: str) -> loop.Objective | None:
        return {"match": self.mismatch, "distil": self.divergence, "train": None}[stage]

    def mismatch(self, windows: Tensor) -> Tensor:
        """Relative errors, so that the layers with the largest outputs do not decide the clipping."""
        errors = []
        for index, (x, target) in zip(self.layers, self._teacher_layers(windows[:, :-1]), strict=True):
            y, target = _mixer(self.student, index)(x).float(), target.float()
            errors.append(F.mse_loss(y, target) / target.square().mean().clamp(min=1e-12))
        return torch.stack(errors).mean()

    def divergence(self, windows: Tensor) -> Tensor:
        ids = windows[:, :-1]
        with torch.no_grad():
            target = self.teacher(ids).flatten(0, 1).log_softmax(-1, dtype=torch.float32)
            chances = target.exp()
            entropy = -target.mul_(chances).sum()
        predicted = self.student(ids).flatten(0, 1).log_softmax(-1, dtype=torch.float32)
        return (-(chances * predicted).sum() - entropy) / len(predicted)

    @torch.no_grad()
    def _teacher_layers(self, ids: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The input and the output of each of the teacher's layers that is converted."""
        seen: list[tuple[Tensor, Tensor]] = []
        with ExitStack() as hooks:
            for index in self.layers:
                mixer = _mixer(self.teacher, index)
                hooks.enter_context(mixer.register_forward_hook(lambda _, x, y: seen.append((x[0], y))))
            self.teacher._hidden_states(ids, None, None, None)
        return seen


def freeze(teacher: HybridLM, dtype: torch.dtype) -> HybridLM:
    """Cast once the matrices that autocast would cast at every step. The residual stream stays in float32."""
    teacher.requires_grad_(False).float()
    for module in teacher.modules():
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(module.weight.to(dtype), requires_grad=False)
    return teacher


def _mixer(model: HybridLM, index: int) -> nn.Module:
    return model.get_submodule(f"layers.{index}.mixer")
