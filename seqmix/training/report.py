"""What a run says about itself. The commands print it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from seqmix.distributed.ranks import Ranks
from seqmix.training.corpus import Corpus
from seqmix.training.devices import device_name
from seqmix.training.folder import RunFolder
from seqmix.training.loop import Plan
from seqmix.training.text import Text

_log = logging.getLogger("seqmix")


class Report:
    """Labelled lines, logged to the `seqmix` logger. A subclass may override `say` and `progress`."""

    def say(self, label: str, value: str) -> None:
        _log.log(
            logging.WARNING if label in ("skipped", "raw JSON") else logging.INFO, "%s: %s", label, value
        )

    @contextmanager
    def progress(self, plan: Plan, done: int) -> Iterator[Callable[[float], None]]:
        """Yield a function to call after each step, with the last loss that was read."""
        yield lambda loss: None

    def text(self, source: Text, corpus: Corpus, name: str) -> None:
        self.say(
            "text",
            f"{name}, {source.num_files:,} file{'s' * (source.num_files > 1)}: "
            f"{corpus.train_size:,} {corpus.unit} to train on, {corpus.held_out.numel():,} held out",
        )
        for reason in source.skipped[:3]:
            self.say("skipped", reason)
        if len(source.skipped) > 3:
            self.say("skipped", f"and {len(source.skipped) - 3:,} more")
        if source.raw_json:
            first, *others = source.raw_json
            files = f"{first} and {len(others):,} more" if others else str(first)
            self.say(
                "raw JSON", f"{files}: read as plain text: not valid JSON, or no record has --text-field"
            )

    def machine(self, ranks: Ranks, dtype: torch.dtype, backends: str, *, shard: bool = False) -> None:
        self.say("device", f"{device_name(ranks.device)}, {str(dtype).removeprefix('torch.')}")
        if ranks.is_grouped:
            grid = f"{ranks.data_size} across the batch by {ranks.context_size} along the sequence"
            self.say("ranks", f"{ranks.size} under {'FSDP2' if shard else 'DDP'}, {grid}")
        self.say("backend", backends)

    def output(self, folder: RunFolder, resume: bool) -> None:
        self.say("output", f"{folder.path}{', replacing the model saved there' if folder.replaces else ''}")
        if resume:
            start = folder.start
            self.say(
                "resuming", f"after step {start.step:,}" if start else "no checkpoint yet, so from step 1"
            )


class Silence(Report):
    """The report of every rank but the leader."""

    def say(self, label: str, value: str) -> None:
        pass
