"""What users stored with a release opens, whole. The files in `tests/data/release-*` were written by that release."""

import json
from pathlib import Path

import pytest

from outrider.cli import main
from tests.released.drafts import METHODS, drafts

ROOT = Path(__file__).parents[2]
RELEASE = ROOT / "tests" / "data" / "release-0.1.0"


def test_a_config_file_gives_every_setting_as_it_did(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.delenv("OUTRIDER_API_KEY", raising=False)
    parent = main.make_context("outrider", ["serve"])
    context = main.commands["serve"].make_context("serve", ["--config", "tests/data/config-version-1.yaml"], parent)
    found = json.loads(json.dumps(context.params, default=str))
    expected = json.loads((RELEASE / "settings.json").read_text())
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize("method", METHODS)
async def test_a_trained_head_drafts_as_it_did(method):
    found, expected = await drafts(RELEASE, method), json.loads((RELEASE / "drafts.json").read_text())[method]
    assert found["tokens"] == expected["tokens"]
    assert found["logits"] == pytest.approx(expected["logits"], abs=0.02)
    assert found["accepted"] >= 0.8 * expected["accepted"] > 0
