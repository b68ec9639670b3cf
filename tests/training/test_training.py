"""`outrider train`, which is also the proof that the heads are wired right."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from outrider.cli import main
from outrider.errors import OutriderError
from outrider.training.run import METHODS, train
from outrider.training.settings import TrainSettings
from tests.support.local import local_engine


@pytest.mark.parametrize("method", METHODS)
async def test_a_served_head_gets_the_acceptance_that_training_measured(lessons, trained, method):
    folder, reported = trained[method]
    _, *rows = map(json.loads, lessons["answers"].read_text().splitlines())
    rows = [row for row in rows if len(row["answer"]) > 1]
    random.Random(0).shuffle(rows)
    stats = []
    for row in rows[: len(rows) // 10]:
        async with local_engine(lessons["model"], folder, pages=16) as local:  # afresh, so that no prefix is cached
            stats.append((await local.complete(row["prompt"], max_tokens=40, speculation={"draft_len": 3})).speculation)
    served = 1 + sum(s.accepted for s in stats) / sum(s.rounds for s in stats)
    assert served == pytest.approx(reported.accepted_length, rel=0.05)
    assert reported.accepted_length > reported.with_shuffled_features + 0.15


class Interrupt(Exception):
    pass


def stop_after_an_epoch(line):
    if line.startswith("epoch 2"):
        raise Interrupt


def test_a_run_that_is_stopped_goes_on_to_the_same_head(lessons, trained, tmp_path):
    settings = TrainSettings(method="redrafter", output=tmp_path, **lessons)
    with pytest.raises(Interrupt):
        train(settings, stop_after_an_epoch)
    with (tmp_path / "unfinished" / "hidden_states.bin").open("r+b") as file:
        file.truncate(100_001)
    with pytest.raises(OutriderError, match="has another method"):
        train(TrainSettings(method="medusa", output=tmp_path, **lessons))
    lines = []
    train(settings, lines.append)
    assert lines[0] == "resuming at 33%"
    whole, resumed = (load_file(Path(folder) / "model.safetensors") for folder in (trained["redrafter"][0], tmp_path))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors"}
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.slow
def test_the_command_answers_only_what_is_missing(lessons, trained, tmp_path):
    whole = lessons["answers"].read_bytes()
    (tmp_path / "answers.jsonl").write_bytes(whole[:-300])
    arguments = ["train", lessons["model"], str(lessons["prompts"]), "--output", str(tmp_path), "--max-tokens", "40"]
    done = CliRunner().invoke(main, [*arguments, "--max-minutes", "0.01", "--epochs", "1000"])
    assert done.exit_code == 0, done.output
    assert "tokens a round held out" in done.output
    assert (tmp_path / "answers.jsonl").read_bytes() == whole
    again = CliRunner().invoke(main, arguments)
    assert (again.exit_code, "already holds a checkpoint" in again.output) == (1, True)


def test_answers_for_another_target_are_refused(lessons, trained, target, tmp_path):
    shutil.copy(lessons["answers"], tmp_path)
    with pytest.raises(OutriderError, match="holds answers for another target"):
        train(TrainSettings(**lessons | {"model": target, "answers": None, "output": tmp_path}))


def test_a_file_that_holds_something_else_is_left_alone(lessons, tmp_path):
    before = lessons["prompts"].read_bytes()
    with pytest.raises(OutriderError, match="not a file of answers"):
        train(TrainSettings(**lessons | {"answers": lessons["prompts"], "output": tmp_path}))
    assert lessons["prompts"].read_bytes() == before


def test_after_diverging_it_starts_afresh(lessons, trained, tmp_path):
    with pytest.raises(OutriderError, match="lower --learning-rate"):
        train(TrainSettings(output=tmp_path, learning_rate=1e4, **lessons))
    assert train(TrainSettings(output=tmp_path, **lessons)) == trained["eagle3"][1]


def test_a_setting_that_is_not_a_number_is_refused_at_once(lessons, tmp_path):
    with pytest.raises(OutriderError, match="--held-out must be a number"):
        TrainSettings(**lessons | {"output": tmp_path, "held_out": float("nan")})
