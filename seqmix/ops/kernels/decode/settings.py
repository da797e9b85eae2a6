"""Launch settings of the decode kernels."""

import functools
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from seqmix.ops.kernels import settings
from seqmix.ops.kernels.settings import Card, Setting


class DecodeSettings(NamedTuple):
    rows: Setting  # for kernels whose program handles one head's vectors
    delta: Setting  # its tile counts entries of the state
    walk: Setting  # its step is the tokens that it fetches at once
    attend: Setting  # for the queries of a step
    attend_many: Setting  # and of a longer call
    combine: Setting  # its step is the shares that it merges at once
    gates: Setting  # its step is the gates that it sums at once
    fold: Setting
    carry: Setting
    attend_programs: int  # the keys are split until there are this many, which should all fit at once
    carry_programs: int


@functools.cache
def tile_width(channels: int) -> int:
    """As in training, no tile is narrower than 64."""
    return max(64, triton.next_power_of_2(channels))


def decode_settings(like: Tensor, width: int = 128) -> DecodeSettings:
    return _table(settings.card_of(like.device), like.dtype, width > 128)


@functools.cache
def _table(card: Card, dtype: torch.dtype, is_wide: bool) -> DecodeSettings:
    """The steps of ``attend`` and ``carry`` must divide ``FOLD``, and that of ``walk`` ``RUN``."""
    half = DecodeSettings(
        rows=Setting(1),
        delta=Setting(1, tile=512, registers=64),
        walk=Setting(1, step=4),
        attend=Setting(4, 3, 16, 64),
        attend_many=Setting(4, 3 if card.capability == 90 else 2, 64, 64),
        combine=Setting(1, step=8),
        gates=Setting(8, step=2048),
        fold=Setting(8),
        carry=Setting(8, 4 if card.capability == 90 else 3, step=32),
        attend_programs=(3 if card.capability == 90 else 2) * card.multiprocessors,
        carry_programs=card.multiprocessors,
    )
    if dtype != torch.float32:
        attend = Setting(4, 3 if card.capability == 90 else 2, 16, 32)
        return half._replace(attend=attend, attend_many=attend) if is_wide else half
    attend = Setting(8, 2, 16, 16) if is_wide else Setting(4, 2, 16, 32)
    return half._replace(attend=attend, attend_many=attend, carry=Setting(8, 2, step=16))
