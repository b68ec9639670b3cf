from dataclasses import replace
from pathlib import Path

import grpc
import pytest

from outrider.api.guard import Guard
from outrider.config import EngineConfig
from outrider.errors import AuthenticationError, StartupError
from outrider.startup.model_setup import ModelSetup
from outrider.wire import worker_pb2 as wire
from outrider.wire.transport import Access, bearer
from outrider.workers.runtime.certificates import self_signed
from outrider.workers.runtime.files import with_local_files
from outrider.workers.runtime.service import WorkerServer
from outrider.workers.target import TargetWorker
from tests.support.local import load, local_engine, vocabulary_of
from tests.support.tiny import save_model


async def outcome_of(endpoint, secret, method="Worker/Reset"):
    async with endpoint.channel() as channel:
        message = wire.ResetRequest(epoch=1).SerializeToString()
        return await channel.unary_unary(f"/outrider.worker.v1.{method}")(message, metadata=bearer(secret)).code()


@pytest.mark.parametrize("tls", [False, True])
async def test_a_worker_answers_only_its_own_deployment(target, tls):
    server = WorkerServer(TargetWorker(load(target), vocabulary_of(target)), Access("secret", tls))
    try:
        for method in ("Worker/Reset", "Worker/Ping", "TargetWorker/Verify"):
            for secret in (None, "secre", "secret2"):
                assert await outcome_of(server.endpoint, secret, method) is grpc.StatusCode.UNAUTHENTICATED
        for certificate in (self_signed()[1], b"") if tls else ():
            other = replace(server.endpoint, certificate=certificate)
            assert await outcome_of(other, "secret") is grpc.StatusCode.UNAVAILABLE
        assert await outcome_of(server.endpoint, "secret") is grpc.StatusCode.OK  # so no stranger's reset was applied
    finally:
        server.stop()


def test_without_a_key_only_the_servers_own_host_may_operate_it():
    for peer in ("127.0.0.1", "::1", "::ffff:127.0.0.1"):
        Guard().check_operator(peer)
    Guard("key").check_operator("192.0.2.1")
    with pytest.raises(AuthenticationError, match="only from its own host"):
        Guard().check_operator("192.0.2.1")


def test_a_host_without_the_coordinators_folder_asks_the_hub_for_the_same_commit(target):
    def elsewhere(name):
        config = ModelSetup.open(EngineConfig(model=name, ray_address="auto")).worker("target")
        moved = Path("/nowhere") / config.source.folder.name
        origins = (replace(config.origins[0], folder=moved),)
        return config, replace(config, source=replace(config.source, folder=moved), origins=origins)

    config, moved = elsewhere("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert with_local_files(moved).source == config.source
    with pytest.raises(StartupError, match="has no folder /nowhere/target"):
        with_local_files(elsewhere(target)[1])


CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({witness!r}).touch()


class HerdConfig(LlamaConfig):
    model_type = "herd"


class Herd(LlamaForCausalLM):
    config_class = HerdConfig
"""


async def test_a_checkpoints_own_code_runs_only_when_asked(target, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, witness = Path(save_model(tmp_path / "model")), tmp_path / "ran"
    (folder / "herd.py").write_text(CODE.format(witness=str(witness)))
    own = '"herd", "auto_map": {"AutoConfig": "herd.HerdConfig", "AutoModelForCausalLM": "herd.Herd"}'
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"llama"', own))
    with pytest.raises(StartupError, match="--trust-remote-code"):
        ModelSetup.open(EngineConfig(model=str(folder)))
    assert not witness.exists()
    async with local_engine(str(folder), trust_remote_code=True) as theirs, local_engine(target) as ours:
        assert (await theirs.complete([5], max_tokens=5)).text == (await ours.complete([5], max_tokens=5)).text
    assert witness.exists()
