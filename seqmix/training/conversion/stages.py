"""What each stage trains, and towards what.

match    the converted layers, each on its teacher's input      mean of |y - y_teacher|^2 / |y_teacher|^2
distil   the converted layers, within the whole student         KL(teacher || student) of the next token
train    every weight                                           the next token's loss
"""

import types
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.distributed.ranks import Ranks
from seqmix.training import loop
from seqmix.training.conversion.student import mixer_of, split_parameters
from seqmix.training.saved import Model

# The new weights start from nothing, so they learn faster. Adam moves a projection's output in proportion to
# its width, so the factor falls beyond the width at which it was chosen.
_NEW_FACTOR, _NEW_FACTOR_WIDTH = 10, 576


@dataclass(frozen=True)
class Pair:
    """A teacher, and its student with the indices of the converted layers."""

    teacher: Model
    student: Model
    layers: Sequence[int]
    ranks: Ranks | None = None  # if they share the two models

    @classmethod
    def placed(
        cls, teacher: Model, student: Model, layers: Sequence[int], ranks: Ranks, dtype: torch.dtype
    ) -> "Pair":
        """On this process's device, or under a launcher sharded by FSDP2."""
        teacher.requires_grad_(False).float()
        if not ranks.is_grouped:
            return cls(_precast(teacher, dtype).to(ranks.device), student.to(ranks.device), layers)
        from torch.distributed.fsdp import register_fsdp_forward_method  # slow to import

        for model in (teacher, student):
            mixers = [mixer_of(model, index) for index in layers] if model is student else []
            ranks.shard([*mixers, *model.layers, model], dtype)
            vars(model)["as_root"] = types.MethodType(_call, model)
            register_fsdp_forward_method(model, "as_root")
            with torch.no_grad():
                _as_root(model, list)  # FSDP2 notes the dtypes at its first call, and skips frozen weights.
        return cls(teacher, student, layers, ranks)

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
        inputs, targets = zip(*self._teacher_layers(windows[:, :-1]), strict=True)
        mixers = [mixer_of(self.student, index) for index in self.layers]
        outputs = _as_root(self.student, lambda: [mix(x) for mix, x in zip(mixers, inputs, strict=True)])
        errors = [F.mse_loss(y.float(), target.float()) for y, target in zip(outputs, targets, strict=True)]
        sizes = torch.stack([target.float().square().mean() for target in targets])
        if self.ranks is not None:  # Those of the whole batch, as in one process.
            sizes = self.ranks.total(sizes) / self.ranks.size
        return (torch.stack(errors) / sizes.clamp(min=1e-12)).mean()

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

        def note(mixer: nn.Module, inputs: Any, y: Any) -> None:
            seen.append((inputs[0], y[0] if isinstance(y, tuple) else y))

        with ExitStack() as hooks:
            for index in self.layers:
                hooks.enter_context(mixer_of(self.teacher, index).register_forward_hook(note))
            _as_root(self.teacher, lambda: self.teacher.backbone(ids))
        return seen


def _precast(teacher: Model, dtype: torch.dtype) -> Model:
    """Cast once the matrices that autocast would cast at every step. The residual stream stays in float32."""
    for module in teacher.modules():
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(module.weight.to(dtype), requires_grad=False)
    return teacher


def _as_root(model: Model, run: Callable[[], Any]) -> Any:
    """`run` some of `model`'s modules. Under FSDP2 every pass must begin at the whole model."""
    return vars(model)["as_root"](run) if "as_root" in vars(model) else run()


def _call(model: Model, run: Callable[[], Any]) -> Any:
    return run()
