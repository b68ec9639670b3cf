"""The one training loop: distil the target's distributions into a head, and measure what it would get accepted."""

import math
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from outrider.acceptance import mean_accepted_length
from outrider.errors import OutriderError
from outrider.training.corpus import Batch, Corpus
from outrider.training.heads import TrainableHead
from outrider.training.settings import TrainSettings

_SHARPNESS = 1.5  # multiplies the teacher's logits, since only the likeliest token is ever accepted
_DEPTH_DECAY = 0.8
_WARM_UP = 0.03
_CUT_SHARE = 0.25  # this share of the examples lose their start, as they would after a prefix-cache hit
_SAVE_SECONDS = 60


class DivergedError(OutriderError):
    pass


class Trainer:
    def __init__(self, head: TrainableHead, corpus: Corpus, held_out: int, settings: TrainSettings) -> None:
        """The first `held_out` examples are never trained on."""
        self.head, self.step, self.seconds = head, 0, 0.0
        self._corpus, self._settings = corpus, settings
        self._held_out, self._training = range(held_out), range(held_out, len(corpus.examples))
        self._per_epoch = math.ceil(len(self._training) / settings.batch_size)
        self._steps = math.ceil(settings.epochs * self._per_epoch)
        spec = head.spec
        self._device = spec.embedding.device
        self._rate = settings.learning_rate or head.LEARNING_RATE * min(2, 512 / spec.hidden_size)
        self._optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), weight_decay=0.05, fused=True)
        self._others = len(spec.vocabulary)  # the row that stands for all the other tokens
        self._rows = torch.full((spec.vocab_size,), self._others, device=self._device)
        self._rows[spec.vocabulary] = torch.arange(self._others, device=self._device)
        self._log_counts = torch.bincount(self._rows, minlength=self._others + 1).clamp(min=1e-9).log()

    def state_dict(self) -> dict[str, Any]:
        modules = {"head": self.head.state_dict(), "optimizer": self._optimizer.state_dict()}
        return modules | {"step": self.step, "seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.head.load_state_dict(state["head"])
        self._optimizer.load_state_dict(state["optimizer"])
        self.step, self.seconds = state["step"], state["seconds"]

    @property
    def progress(self) -> float:
        return max(self.step / self._steps, self.seconds / 60 / (self._settings.max_minutes or math.inf))

    def run(self, save: Callable[[], None], report: Callable[[str], None]) -> None:
        style, saved = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}", self.seconds
        with tqdm(desc="training", initial=self.progress, total=1, bar_format=style, disable=None) as bar:
            while self.progress < 1:
                loss = self._train_step()
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                bar.update(min(self.progress, 1) - bar.n)
                ends_epoch = self.step % self._per_epoch == 0
                if ends_epoch or self.seconds - saved > _SAVE_SECONDS:
                    save()
                    saved = self.seconds
                if ends_epoch and self.progress < 1:
                    report(
                        f"epoch {self.step // self._per_epoch}: {self.accepted_length():.2f} tokens a round held out"
                    )

    @torch.no_grad()
    def accepted_length(self, shuffled: bool = False) -> float:
        """The `mean_accepted_length` that greedy chains would have on the held-out answers."""
        rounds = accepted = 0
        for start in self._held_out[:: self._settings.batch_size]:
            batch = self._corpus.batch(self._held_out[start:][: self._settings.batch_size], self._device)
            if shuffled:
                real, order = batch.tokens >= 0, torch.Generator().manual_seed(start)
                batch.states[real] = batch.states[real][torch.randperm(int(real.sum()), generator=order)]
            wanted = _roots(batch)
            guesses = [logits[:, :-1].argmax(1) for logits in self.head(batch, wanted)]
            right = [self.head.spec.vocabulary[row] == batch.ahead(k + 2)[wanted] for k, row in enumerate(guesses)]
            runs = torch.stack(right).cumprod(0).sum(0)
            for example in runs.split(wanted.sum(1).tolist()):
                position = 0
                while position < len(example):
                    rounds, accepted = rounds + 1, accepted + int(example[position])
                    position += int(example[position]) + 1
        return mean_accepted_length(accepted, max(rounds, 1))

    def _train_step(self) -> float:
        started, progress = time.monotonic(), self.progress
        for group in self._optimizer.param_groups:
            warm_up = max(progress, 1 / self._steps) / _WARM_UP
            group["lr"] = self._rate * min(1, warm_up, 2 * (1 - progress))
        indices = self._batches(self.step // self._per_epoch)[self.step % self._per_epoch]
        cuts = random.Random(f"{self._settings.seed} step {self.step}")
        starts = [len(self._corpus.examples[index].prompt) for index in indices]
        skips = [cuts.randrange(start) if cuts.random() < _CUT_SHARE else 0 for start in starts]
        loss = self._loss(self._corpus.batch(indices, self._device, skips))
        self._optimizer.zero_grad()
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0).isfinite():
            raise DivergedError("training has diverged: start again with a lower --learning-rate")
        self._optimizer.step()
        self.step, self.seconds = self.step + 1, self.seconds + time.monotonic() - started
        return loss.item()

    def _batches(self, epoch: int) -> list[Sequence[int]]:
        """Of examples with similar lengths, so that little is padding."""
        order, size = random.Random(f"{self._settings.seed} epoch {epoch}"), self._settings.batch_size
        indices = sorted(self._training, key=lambda i: len(self._corpus.examples[i].tokens) * order.uniform(1, 1.2))
        return order.sample([indices[start : start + size] for start in range(0, len(indices), size)], self._per_epoch)

    def _loss(self, batch: Batch) -> Tensor:
        wanted = _roots(batch)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=_has_fast_bfloat16(self._device)):
            all_logits = self.head(batch, wanted)
            teacher = self._teacher(batch)
        # Row i of the teacher is for the token after the i-th root, and an example's roots are consecutive.
        loss = torch.zeros((), device=self._device)
        for depth, logits in enumerate(all_logits):
            known = batch.ahead(depth + 2)[wanted] >= 0
            losses = functional.cross_entropy(logits + self._log_counts, teacher.roll(-depth, 0), reduction="none")
            loss = loss + _DEPTH_DECAY**depth * (losses * known).sum() / known.sum().clamp(min=1)
        return loss

    def _teacher(self, batch: Batch) -> Tensor:
        wanted = _roots(batch)
        logits = functional.linear(batch.states[:, 1:, -1][wanted[:, :-1]], self.head.spec.output)
        is_other = (self._rows[batch.ahead(2)[wanted]] == self._others)[:, None]
        return torch.cat([(_SHARPNESS * logits.float()).softmax(1) * ~is_other, is_other], dim=1)


def _roots(batch: Batch) -> Tensor:
    """The positions at which a round could start: the next token is the answer's, and not its last."""
    return functional.pad(batch.is_answer, (0, 1))[:, 1:] & (batch.ahead(2) >= 0)


def _has_fast_bfloat16(device: torch.device) -> bool:
    return torch.cuda.is_bf16_supported() if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
