"""A tiny model of each family on the Triton back end, against the same model on the reference."""

import pytest
import torch

from outrider.kernels.checked import CheckedKernels
from outrider.kernels.gpu import TritonKernels
from outrider.kernels.layout import Span, StateUse
from outrider.kernels.reference import ReferenceKernels
from outrider.kernels.weights import WeightFormat
from tests.support.families import FAMILIES, save_family
from tests.support.gpu import DEVICE, HAS_GPU, slow_without_gpu
from tests.support.gpu_model import LIMITS, TOKENS, load
from tests.support.tiny import VOCAB

pytestmark = [slow_without_gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def saved(folder, family):
    """With a short window, since the interpreter is slow."""
    window = {"sliding_window": 4} if "sliding_window" in FAMILIES[family][1] else {}
    return save_family(folder, family, **window)


def forward(model, tokens, *spans):
    return model.forward(tokens, spans, range(len(tokens)))


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("family", "format"),
    [
        *((family, WeightFormat.DENSE) for family in FAMILIES),
        *((f, WeightFormat.INT8) for f in ("gpt_oss", "qwen3_5_moe")),
    ],
)
def test_eager_and_static_passes_match_the_reference(tmp_path, family, format):
    """An eager prefill, a tree, and then its accepted branch beside a new sequence, both in padded buckets."""
    folder, kernels = saved(tmp_path, family), CheckedKernels(TritonKernels(DEVICE), VOCAB, LIMITS)
    ours, reference = (load(folder, each, format=format) for each in (kernels, ReferenceKernels(torch.device("cpu"))))
    assert (kernels.name, kernels.warnings) == ("triton+graphs" if HAS_GPU else "triton", [])
    first = Span([3], 0, 5, more_pages=[[1]], state=StateUse(2))
    passes = [
        [first],
        [first._replace(start=5, plain=0, tree_masks=[1, 3, 5])],
        [Span([0], 0, 0, [1]), first._replace(start=7, plain=0, tree_masks=[1, 3], state=StateUse(2, [0, 2]))],
    ]
    for index, spans in enumerate(passes):
        assert (ours._step.bucket_for(spans, ()) is None) == (index == 0)
        tokens = TOKENS[5 * index :][: sum(span.rows for span in spans)]
        actual, expected = (forward(model, tokens, *spans) for model in (ours, reference))
        torch.testing.assert_close(actual.logits.cpu(), expected.logits, atol=0.02, rtol=0)
        assert actual.experts_read == expected.experts_read
        if index == 1:  # node 2 is accepted, and takes the entry of node 1
            for model in (ours, reference):
                for group, kind in enumerate(group.kind for group in model.groups):
                    if kind != "recurrent":
                        page = first.page_table(group)[0]
                        model.move([16 * page + 7], [16 * page + 6], group)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe", "gemma4", "gemma4_moe"])
def test_deterministic_logits_have_the_same_bits_alone_and_on_a_branch_in_a_batch(tmp_path, family, ordered_products):
    model = load(saved(tmp_path, family), TritonKernels(DEVICE, deterministic=True))
    alone = [forward(model, TOKENS[i : i + 1], Span([0], i, 1)).logits for i in range(3)]
    spans = [Span([1], 0, 1, state=StateUse(1)), Span([2], 0, 1, [1, 3, 5], state=StateUse(2))]
    together = forward(model, [9, TOKENS[0], TOKENS[1], 9, TOKENS[2]], *spans).logits
    assert torch.equal(together[[1, 2, 4]], torch.cat(alone))
