"""What some sequences want from a verify pass besides their tokens: log probabilities, beam candidates, hidden states.

Each is queued on the device behind the pass, and read after the pass's one wait.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from outrider.decoding.pipeline import Failure, LogitsPipeline
from outrider.kernels import transfer
from outrider.wire.worker_pb2 import Features, Reading, Verdict, VerifyTask
from outrider.workers.hidden_states import PackedRun
from outrider.workers.sequences import Walk
from outrider.workers.verify_pass import VerifyPass

# How many rows' log probabilities are computed at once. A CPU is fastest while they stay in its cache.
_CPU_READ_ROWS = 4
_GPU_READ_ROWS = 256

Completion = Callable[[Verdict, Walk], None]
"""Adds a result to a sequence's verdict, once it has arrived."""


class VerdictDetails:
    def __init__(self, pipeline: LogitsPipeline, verify: VerifyPass, tasks: Sequence[VerifyTask]) -> None:
        """Make it before the pass is queued, since it asks for rows of logits. `tasks` are its first sequences'."""
        self._pipeline, self._pass, self._tasks = pipeline, verify, tasks
        self.completions: list[tuple[int, Completion]] = []  # each with the index of its sequence
        drawn_inside: dict[tuple[int, int], int] = {}
        for index, task in enumerate(tasks):
            sequence = verify.sequences[index]
            in_tree = sequence.end - sequence.start - 1 if index in verify.tree_of else sequence.end
            if rows := [each.row for each in task.readouts if not each.HasField("token") and each.row < in_tree]:
                history = sequence.history.unconstrained()
                drawn_inside |= {(index, row): verify.draw_inside(index, row, history) for row in rows}
        self._readout_rows = {
            index: [
                drawn_inside[index, each.row]
                if (index, each.row) in drawn_inside
                else verify.logits_row(index, each.row)
                for each in task.readouts
            ]
            for index, task in enumerate(tasks)
            if task.readouts
        }
        self._beam_rows = {
            index: verify.logits_row(index, sequence.end - sequence.start - 1)
            for index, (task, sequence) in enumerate(zip(tasks, verify.sequences, strict=False))
            if task.candidates and sequence.decodes
        }

    def queue(self) -> None:
        self._queue_logprobs()
        for index, rows in self._readout_rows.items():
            self._queue_readouts(index, rows)
        for index, row in self._beam_rows.items():
            self._queue_candidates(index, row)
        for index, task in enumerate(self._tasks):
            if task.features.layers:
                self._queue_returned_states(index, task.features)

    def _queue_logprobs(self) -> None:
        verify, length = self._pass, self._pass.paths.shape[1]
        top_ns = {i: n for i in verify.drawing if (n := verify.sequences[i].history.logprobs) is not None}
        if not top_ns:
            return
        paths = verify.paths_of(top_ns)
        read = self._readings(paths.view(-1), verify.drawn[paths.view(-1)], max(top_ns.values()))

        def completion(first: int, top_n: int) -> Completion:
            return lambda verdict, walk: verdict.logprobs.extend(read(first + i, top_n) for i in range(len(walk.nodes)))

        self.completions += [(index, completion(i * length, n)) for i, (index, n) in enumerate(top_ns.items())]

    def _queue_readouts(self, index: int, rows: Sequence[int]) -> None:
        readouts, drawn = self._tasks[index].readouts, self._pass.drawn
        given = [readout.token if readout.HasField("token") else -1 for readout in readouts]
        on_device, tokens = transfer.upload_packed([np.array(rows), np.array(given)], drawn.device)
        if -1 in given:
            tokens = torch.where(tokens < 0, drawn[on_device.clamp(max=len(drawn) - 1)], tokens)
        read = self._readings(on_device, tokens, max(readout.top_n for readout in readouts))

        def complete(verdict: Verdict, _: Walk) -> None:
            verdict.readings.extend(read(row, readout.top_n) for row, readout in enumerate(readouts))

        self.completions.append((index, complete))

    def _queue_candidates(self, index: int, row: int) -> None:
        verify, history = self._pass, self._pass.sequences[index].history
        logits, top_n = verify.logits[row, None], history.logprobs or 0
        ranked = self._pipeline.beam_candidates(logits, history, self._tasks[index].candidates, verify.downloads)
        read = self._pipeline.token_logprobs(logits, verify.drawn.new_zeros(1), top_n, verify.downloads)

        def complete(verdict: Verdict, _: Walk) -> None:
            if isinstance(candidates := ranked(), Failure):
                verdict.error, verdict.error_code = candidates
            else:
                verdict.candidates.extend(candidates)
            verdict.logprobs.append(read(0, top_n))

        self.completions.append((index, complete))

    def _queue_returned_states(self, index: int, features: Features) -> None:
        packed = queue_states(self._pass, [index], features)

        def complete(verdict: Verdict, walk: Walk) -> None:
            verdict.hidden_states.CopyFrom(packed(index, walk).message())

        self.completions.append((index, complete))

    def _readings(self, rows: Tensor, tokens: Tensor, top_n: int) -> Callable[[int, int], Reading]:
        step, verify = _CPU_READ_ROWS if rows.is_cpu else _GPU_READ_ROWS, self._pass
        parts = [
            self._pipeline.token_logprobs(verify.logits[some_rows], some_tokens, top_n, verify.downloads)
            for some_rows, some_tokens in zip(rows.split(step), tokens.split(step), strict=True)
        ]
        return lambda row, top_n: parts[row // step](row % step, top_n)


def queue_states(verify: VerifyPass, indices: Sequence[int], features: Features) -> Callable[[int, Walk], PackedRun]:
    """Download the hidden states of these sequences' computed tokens and padded paths.

    Returns a function that packs a sequence's, given its walk.
    """
    layers, length = features.layers[:], verify.paths.shape[1]
    prompts = {i: states for i in indices if (states := verify.prompt_states(i, layers)) is not None}
    if features.newest_only:
        prompts = {index: states[-1:] for index, states in prompts.items()}
    drawing: Sequence[int] = [index for index in indices if index in verify.tree_of]
    if 2 * len(drawing) >= len(verify.drawing):  # picking them out would take another upload, and save little
        drawing = verify.drawing
    paths, path_starts = verify.paths_of(drawing), {index: place * length for place, index in enumerate(drawing)}
    states = torch.cat([verify.states_at(paths.view(-1), layers), *prompts.values()])
    if states.shape[1] * states.itemsize % 4:  # a download is in words
        states = states.float()
    dtype, fetched = str(states.dtype).removeprefix("torch."), verify.downloads.add(states.view(torch.int32))
    places = _places(paths.numel(), prompts)

    def packed(index: int, walk: Walk) -> PackedRun:
        first = path_starts.get(index, 0)
        before, along = fetched()[places.get(index, slice(0))], fetched()[first : first + len(walk.nodes)]
        rows = np.concatenate([before, along]) if len(before) else along
        rows = rows[-1:] if features.newest_only else rows
        end = verify.sequences[index].end + len(along) - (index in verify.tree_of)
        return PackedRun(end - len(rows), len(rows), rows.tobytes(), dtype)

    return packed


def _places(start: int, parts: Mapping[int, Tensor]) -> dict[int, slice]:
    places = {}
    for index, part in parts.items():
        places[index] = slice(start, start := start + len(part))
    return places
