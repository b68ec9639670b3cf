import json
import random

import pytest

from outrider.training.run import METHODS, train
from outrider.training.settings import TrainSettings
from tests.support.tiny import CORPUS, save_model


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """A target with layers enough for EAGLE-3's usual three, and room for the description of tools."""
    return save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8, max_position_embeddings=1024)


@pytest.fixture(scope="session")
def pupil(tmp_path_factory):
    """A target that is simple enough for a head to learn in seconds."""
    return save_model(tmp_path_factory.mktemp("pupil"), max_position_embeddings=1024, branch_scale=0.05)


@pytest.fixture(scope="session")
def lessons(pupil, tmp_path_factory):
    """Settings whose answers are generated once, by whichever run comes first."""
    folder, rng = tmp_path_factory.mktemp("lessons"), random.Random(0)
    texts = (" ".join(rng.choices(CORPUS[0].split(), k=rng.randint(2, 9))) for _ in range(160))
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    files = {"prompts": folder / "prompts.jsonl", "answers": folder / "answers.jsonl"}
    return {"model": pupil, "max_tokens": 40, "draft_vocab_size": 250, "epochs": 6, "held_out": 0.1, **files}


@pytest.fixture(scope="session")
def trained(lessons, tmp_path_factory):
    """For each method, a head's folder and the figures that training reported."""
    folders = {method: tmp_path_factory.mktemp(method) for method in METHODS}
    return {m: (str(f), train(TrainSettings(method=m, output=f, **lessons))) for m, f in folders.items()}
