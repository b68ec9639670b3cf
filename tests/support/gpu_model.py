"""A tiny model on the Triton back end, for tests/gpu."""

from pathlib import Path

import torch
from transformers import AutoConfig

from outrider.kernels.steps import StepLimits
from outrider.models.architectures import native_config
from outrider.models.loading.weights import Weights
from outrider.models.transformer import Transformer
from tests.support.tiny import VOCAB, cache_groups

LIMITS = StepLimits(requests=4, rows_per_request=9)
TOKENS = torch.randint(2, VOCAB, (40,), generator=torch.Generator().manual_seed(0)).tolist()


def load(folder, kernels, **options):
    config = native_config(AutoConfig.from_pretrained(folder))
    return Transformer(
        config,
        Weights(Path(folder)),
        kernels,
        groups=cache_groups(config, 16, window=options.pop("window", None)),
        max_len=128,
        **options,
    )
