"""Heads in their publishers' layouts, against the publishers' formulas on `transformers`' hidden states."""

import pathlib

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama

from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider.startup.model_setup import ModelSetup
from tests.support import heads
from tests.support.heads import DRAFT_VOCAB, HIDDEN, LLAMA, save_head
from tests.support.local import local_engine, random_tokens, spy_on_drafter, spy_on_logits
from tests.support.tiny import VOCAB, save_model
from tests.support.trees import DraftTree


def dense(tensors, name, x):
    return functional.linear(x, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))


def stack(tensors, at, x):
    block = 0
    while f"{at}.{block}.linear.weight" in tensors:
        x, block = x + functional.silu(dense(tensors, f"{at}.{block}.linear", x)), block + 1
    return x, f"{at}.{block}"


def eagle_logits(model, states, tokens, path, tensors, layers=(2, 4, 5), rope_theta=1e4, **flags):
    tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}

    def norm(name, x):
        weight = tensors.get(f"{name}.weight")
        return x if weight is None else functional.rms_norm(x, x.shape[-1:], weight, 1e-5)

    features = norm("input_norm", torch.cat([states[layer] for layer in layers], dim=1))
    features = torch.cat([norm(f"fc_norm.{i}", part) for i, part in enumerate(features.chunk(3, 1))], dim=1)
    features = dense(tensors, "fc", features)
    embedded = tensors.get("embed_tokens.weight", model.get_input_embeddings().weight)[[*tokens[1:], *path]]
    rotary = modeling_llama.LlamaRotaryEmbedding(LlamaConfig(**LLAMA, rope_theta=rope_theta))
    while True:
        count, normed = len(features), norm("midlayer.hidden_norm", features)
        x = torch.cat([norm("midlayer.input_layernorm", embedded[:count]), normed], dim=1)
        q, k, v = (
            dense(tensors, f"midlayer.self_attn.{n}_proj", x).view(1, count, -1, 16).transpose(1, 2) for n in "qkv"
        )
        q, k = norm("midlayer.self_attn.q_norm", q), norm("midlayer.self_attn.k_norm", k)
        q, k = modeling_llama.apply_rotary_pos_emb(q, k, *rotary(x, torch.arange(count)[None]))
        visible = torch.ones(count, count, dtype=torch.bool).tril().triu(1 - flags.get("window", count))
        attended = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        x = normed if flags.get("norm_before_residual") else features
        x = x + dense(tensors, "midlayer.self_attn.o_proj", attended[0].transpose(0, 1).flatten(1))
        inner = norm("midlayer.post_attention_layernorm", x)
        inner = functional.silu(dense(tensors, "midlayer.mlp.gate_proj", inner)) * dense(
            tensors, "midlayer.mlp.up_proj", inner
        )
        x = (x + dense(tensors, "midlayer.mlp.down_proj", inner))[-1:]
        if count == len(embedded):
            logits = torch.full((VOCAB,), -torch.inf)
            logits[torch.arange(DRAFT_VOCAB) + tensors["d2t"]] = dense(tensors, "lm_head", norm("norm", x))[0]
            return logits
        features = torch.cat([features, norm("norm", x) if flags.get("norm_output") else x])


def medusa_logits(model, states, tokens, path, tensors):
    tensors = {name.removeprefix("medusa_heads."): tensor for name, tensor in tensors.items()}
    x, last = stack(tensors, len(path), states[-1][-1])
    return dense(tensors, last, x) if f"{last}.weight" in tensors else model.lm_head(x)


def redrafter_logits(model, states, tokens, path, tensors):
    state = torch.zeros(HIDDEN)
    for embedded in model.get_input_embeddings().weight[[tokens[-1], *path]]:
        recurrent = "rnn_u.weight" in tensors
        state = (
            functional.silu(dense(tensors, "rnn_w", embedded) + dense(tensors, "rnn_u", state))
            if recurrent
            else embedded + state
        )
    x = torch.cat([states[-1][-1], state])
    x, last = stack(tensors, "lm_head", dense(tensors, "input_proj", x) if "input_proj.weight" in tensors else x)
    return dense(tensors, last, x)


def changed(head, tensors=None, without=(), **options):
    return head[0] | options, {name: t for name, t in (head[1] | (tensors or {})).items() if name not in without}


def speculators(tensors=(), **options):
    shapes = {"embed_tokens.weight": (VOCAB, HIDDEN), "verifier_lm_head.weight": (DRAFT_VOCAB, HIDDEN), **dict(tensors)}
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {"algorithm": "eagle3", "verifier": {"architectures": ["LlamaForCausalLM"]}},
        "draft_vocab_size": DRAFT_VOCAB,
        "target_hidden_size": None,
        "transformer_layer_config": LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 500}},
    }
    return config | options, heads.eagle("layers.0", **shapes)[1]


AUX = "eagle_aux_hidden_state_layer_ids"
QK_NORMS = {f"layers.0.self_attn.{name}_norm.weight": (16,) for name in "qk"}
FC_NORMS = {f"fc_norm.{i}.weight": (HIDDEN,) for i in range(3)}
MODELOPT = {
    **dict.fromkeys(["use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"], True),
    "use_mtp_layernorm": False,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "parallel_draft_heads_num_layers": 1,
}
COPIED_FROM_TARGETS = {
    "decoder_sparse_step": 1,
    "router_aux_loss_coef": 0.001,
    "attention_head_dim": 16,
    "use_qk_norm": True,
    "use_rotary_pos_emb": True,
    "norm_type": "rms",
    "cla_share_factor": 2,
    "use_cla": False,
    "im_end_id": 5,
}
LAYOUTS = {
    "SafeAILab": (heads.eagle(), "pytorch_model.bin", eagle_logits, {}),
    "SpecForge": (
        changed(heads.eagle(), architectures=["LlamaForCausalLMEagle3"], eagle_config={AUX: [0, 2, 6]}, rope_theta=50),
        None,
        eagle_logits,
        {"layers": (1, 3, 7), "rope_theta": 50},
    ),
    "SpecForge 3.1": (
        changed(heads.eagle(**FC_NORMS), fc_norm=True, norm_output=True, sliding_window=6),
        None,
        eagle_logits,
        {"norm_output": True, "window": 6},
    ),
    "NVIDIA": (
        changed(heads.eagle("layers.0"), eagle_config=MODELOPT | {AUX: [0, 2, 6]}),
        None,
        eagle_logits,
        {"layers": (1, 3, 7)},
    ),
    "AngelSlim": (changed(heads.eagle(), **COPIED_FROM_TARGETS), None, eagle_logits, {}),
    "speculators": (
        speculators(
            QK_NORMS | {"input_norm.weight": (3 * HIDDEN,)},
            norm_before_residual=True,
            norm_before_fc=True,
            **{AUX: [1, 2, 6]},
        ),
        None,
        eagle_logits,
        {"layers": (1, 2, 6), "rope_theta": 500, "norm_before_residual": True},
    ),
    "Medusa": (heads.medusa(), "medusa_lm_head.pt", medusa_logits, {}),
    "Medusa, prefixed": (heads.medusa(4, blocks=2, prefix="medusa_heads."), None, medusa_logits, {}),
    "Medusa 2": (heads.medusa(outputs=False), None, medusa_logits, {}),
    "ReDrafter": (heads.redrafter(), None, redrafter_logits, {}),
    "ReDrafter, summing": (heads.redrafter(exit_dim=48, rnn=False), "pytorch_model.bin", redrafter_logits, {}),
}


async def check_logits(target, folder, tensors, reference, options, **flags):
    model = AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)
    async with local_engine(target, folder, prefill_chunk=7, **flags) as local:
        seen = spy_on_logits(local)
        await local.complete(random_tokens(6) * 3, speculation={"draft_len": 3}, max_tokens=9, ignore_eos=True)
        await local.assert_idle(epoch=1)
    assert {len(path) for _, path, _ in seen} == {0, 1, 2}
    for tokens, path, logits in seen:
        states = [layer[0] for layer in model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states]
        expected = reference(model, states, tokens, path, tensors, **options)
        torch.testing.assert_close(logits, expected, atol=0.03, rtol=0.01)


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_draft_logits_at_every_node_of_a_tree(deep, tmp_path, layout):
    (config, tensors), file, reference, options = LAYOUTS[layout]
    folder = save_head(tmp_path, config, tensors, file)
    await check_logits(deep, folder, tensors, reference, options, draft_width=3, draft_ngram=True)


@pytest.mark.parametrize("layout", ["SafeAILab", "Medusa 2", "ReDrafter"])
async def test_a_head_reads_a_target_that_runs_on_transformers_and_replays(tmp_path, layout):
    kinds = ["conv", "full_attention"] * 4
    target = save_model(tmp_path / "target", "lfm2", num_hidden_layers=8, layer_types=kinds)
    (config, tensors), file, reference, options = LAYOUTS[layout]
    await check_logits(target, save_head(tmp_path / "head", config, tensors, file), tensors, reference, options)


async def test_medusa_choices_are_ranks_of_successive_heads(deep, tmp_path):
    folder = save_head(tmp_path, *heads.medusa())
    async with local_engine(deep, folder, medusa_choices="[[0, 1], [2], [0, 0, 3]]") as local:
        proposals, rows = spy_on_drafter(local), spy_on_logits(local)
        await local.complete(random_tokens(9), speculation={"draft_len": 8}, max_tokens=9, ignore_eos=True)
    tokens, _, proposal = proposals[0]
    ranked = {len(path): logits.argsort(descending=True).tolist() for known, path, logits in rows if known == tokens}
    paths = DraftTree(tuple(proposal.tree.tokens), tuple(proposal.tree.parents)).paths[1:]
    choices = {tuple(ranked[depth].index(token) for depth, token in enumerate(path)) for path in paths}
    assert choices == {(0,), (2,), (0, 0), (0, 1), (0, 0, 3)}


EAGLE, MEDUSA, REDRAFTER = heads.eagle(), heads.medusa(), heads.redrafter()
REFUSALS = [
    (changed(EAGLE, hidden_size=128), "another target: its hidden_size is 128, and the target's is 64"),
    (changed(EAGLE, vocab_size=32000), "another target: its vocab_size is 32000"),
    (changed(EAGLE, **{AUX: [2, 16, 29]}), r"another target: it reads layers \[2, 16, 29\]"),
    (speculators(transformer_layer_config=LLAMA | {"model_type": "gemma2"}), "option model_type is not implemented"),
    (changed(EAGLE, without=["midlayer.mlp.up_proj.weight"]), "no tensor midlayer.mlp.up_proj.weight"),
    (changed(EAGLE, without=["d2t"]), "no tensor d2t"),
    (changed(EAGLE, without=["midlayer.hidden_norm.weight"]), "EAGLE-1 and EAGLE-2 are not implemented"),
    (changed(EAGLE, {"d2t": torch.full((DRAFT_VOCAB,), 200)}), "d2t does not lead to distinct ids"),
    (changed(EAGLE, {"mask_hidden": torch.zeros(3)}), "nothing implemented here uses: mask_hidden"),
    (changed(EAGLE, {"midlayer.self_attn.q_proj.bias": torch.zeros(64)}), "no tensor midlayer.self_attn.k_proj.bias"),
    (changed(EAGLE, {"fc.weight": torch.zeros(64, 192).char()}), "fc.weight is torch.int8"),
    (changed(EAGLE, num_hidden_layers=2), "option num_hidden_layers is not implemented"),
    (changed(EAGLE, hidden_act="gelu"), "option hidden_act is not implemented"),
    (changed(EAGLE, layer_types=["chunked_attention"]), "layer_types .* are not implemented"),
    (changed(EAGLE, parallel_drafting=True), "option parallel_drafting is not implemented"),
    (changed(EAGLE, rope_scaling={"type": "longrope"}), "rope settings are not implemented"),
    (changed(EAGLE, rope_scaling={"rope_type": "llama3"}), "rope settings are incomplete"),
    (changed(EAGLE, eagle_config={"use_aux_hidden_state": False}), "option use_aux_hidden_state"),
    (changed(EAGLE, eagle_config=MODELOPT | {"use_last_layernorm": False}), "option use_last_layernorm"),
    (changed(EAGLE, use_input_layernorm_in_first_layer=False), "option use_input_layernorm_in_first_layer"),
    (changed(EAGLE, eagle_config=MODELOPT | {"use_mtp_layernorm": True}), "option use_mtp_layernorm"),
    (changed(EAGLE, eagle_config=MODELOPT | {"parallel_draft_step": 2}), "option parallel_draft_step"),
    (changed(EAGLE, without=["norm.weight"], eagle_config=MODELOPT), "no tensor norm.weight"),
    (changed(EAGLE, {"midlayer.mlp.gate.weight": torch.zeros(4, 64)}, num_experts=4), "uses: midlayer.mlp.gate"),
    (changed(EAGLE, attention_head_dim=32), r"q_proj.weight has the shape \[64, 128\]"),
    (changed(EAGLE, attention_head_dim=32, head_dim=16), "attention_head_dim is 32, but its head_dim is 16"),
    (changed(EAGLE, use_rotary_pos_emb=False), "option use_rotary_pos_emb"),
    (changed(EAGLE, eagle_config={AUX: [0, 2, 6]}, **{AUX: [1, 2, 3]}), r"but \[0, 2, 6\] in eagle_config"),
    (changed(EAGLE, {"layers.0.hidden_norm.weight": torch.ones(64)}), "one tensor twice"),
    (changed(EAGLE, {"fc.weight": torch.zeros(64, 192).to(torch.float8_e4m3fn)}), "fc.weight is torch.float8_e4m3fn"),
    (changed(EAGLE, {"d2t": torch.zeros(DRAFT_VOCAB).long()}), "ids that its t2d leaves out"),
    (changed(EAGLE, num_attention_heads="4"), "num_attention_heads must be of type int"),
    (changed(EAGLE, norm_before_fc=True), "no tensor input_norm.weight"),
    (speculators(speculators_model_type="dflash"), "option speculators_model_type is not implemented: 'dflash'"),
    (changed(MEDUSA, {"1.1.weight": torch.zeros(32000, 64)}), r"1.1.weight has the shape \[32000, 64\]"),
    (changed(MEDUSA, without=["1.0.linear.bias"]), "no tensor 1.0.linear.bias"),
    (changed(MEDUSA, without=["2.1.weight"]), "no tensor 2.1.weight"),
    (changed(MEDUSA, hydra_head_arch="mlp"), "option hydra_head_arch"),
    (changed(REDRAFTER, hidden_size=4096), "another target: its hidden_size is 4096"),
    (changed(REDRAFTER, rnn=False), "nothing implemented here uses: rnn_u"),
    (changed(REDRAFTER, num_draft_layers=3), "no tensor lm_head.3.weight"),
]


@pytest.mark.parametrize(("head", "named"), REFUSALS, ids=[named for _, named in REFUSALS])
def test_a_head_that_does_not_fit_is_refused(deep, tmp_path, head, named):
    with pytest.raises(StartupError, match=f"cannot use {tmp_path} as a draft head for {deep}: .*{named}"):
        ModelSetup.open(EngineConfig(model=deep, draft=save_head(tmp_path, *head)))


def test_d2t_counts_even_where_the_draft_vocabulary_is_whole(deep, tmp_path):
    ids = torch.arange(VOCAB)
    tensors = {"lm_head.weight": torch.zeros(VOCAB, HIDDEN), "d2t": ids.flip(0) - ids}
    folder = save_head(tmp_path, *changed(EAGLE, tensors, draft_vocab_size=VOCAB))
    head = ModelSetup.open(EngineConfig(model=deep, draft=folder)).draft
    assert torch.equal(head.config.target_ids(head.tensors()), ids.flip(0))


def test_labels_that_name_another_target_only_draw_a_warning(deep, tmp_path, caplog):
    verifier = {"architectures": ["Qwen3ForCausalLM"], "name_or_path": "some/other-model"}
    head = changed(EAGLE, model_type="phi3", target_model_type="phi3", speculators_config={"verifier": verifier})
    assert ModelSetup.open(EngineConfig(model=deep, draft=save_head(tmp_path, *head))).draft
    assert "was made for some/other-model" in caplog.text


def test_a_tree_must_leave_eagle_some_context(deep, tmp_path):
    with pytest.raises(StartupError, match="--max-draft-nodes 32 takes over half"):
        ModelSetup.open(
            EngineConfig(model=deep, draft=save_head(tmp_path, *EAGLE), attention_window=32, max_draft_nodes=32)
        )


def test_a_pickle_is_read_as_weights_only(deep, tmp_path):
    class Touch:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "touched",)

    folder = save_head(tmp_path, MEDUSA[0], MEDUSA[1] | {"extra": Touch()}, "medusa_lm_head.pt")
    with pytest.raises(StartupError, match="holds more than weights"):
        ModelSetup.open(EngineConfig(model=deep, draft=folder))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("file", ["medusa_lm_head.pt", "medusa_lm_head.safetensors"])
@pytest.mark.parametrize("size", [0, 300, None])
def test_a_missing_or_cut_file_is_named(deep, tmp_path, file, size):
    folder, path = save_head(tmp_path, *MEDUSA, file), tmp_path / file
    path.unlink() if size is None else path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(StartupError, match=file):
        ModelSetup.open(EngineConfig(model=deep, draft=folder))
