"""gpt-oss: biased experts with a clamped SwiGLU, and attention with learned sinks."""

from collections.abc import Iterator
from dataclasses import dataclass

from outrider.kernels.operations import Gating
from outrider.models.architectures import common
from outrider.models.architectures.options import ModelOptions
from outrider.models.blocks.loader import Loader, Projection
from outrider.models.blocks.mlp import MlpWeights
from outrider.models.config import ModelConfig


@dataclass(frozen=True)
class _InterleavedExperts:
    """The matrices are stored as [experts, inputs, outputs], and the gate's outputs alternate with the up's."""

    router: str = "mlp.router"

    def is_in(self, load: Loader) -> bool:
        return load.has("mlp.experts.gate_up_proj")

    def read(self, load: Loader, count: int, width: int) -> Iterator[MlpWeights]:
        load, hidden = load.within("mlp.experts"), load.hidden_size
        gate_ups, downs = (
            load.tensor("gate_up_proj", count, hidden, 2 * width),
            load.tensor("down_proj", count, width, hidden),
        )
        gate_up_biases = load.tensor("gate_up_proj_bias", count, 2 * width)
        down_biases = load.tensor("down_proj_bias", count, hidden)
        for expert in range(count):
            gate_up = Projection(gate_ups[expert].T, gate_up_biases[expert])
            yield MlpWeights(
                gate=gate_up.outputs(lambda rows: rows[0::2]),
                up=gate_up.outputs(lambda rows: rows[1::2]),
                down=Projection(downs[expert].T, down_biases[expert]),
            )


def gpt_oss(options: ModelOptions) -> ModelConfig:
    options.confirm("experts_per_token", options.num_experts_per_tok)
    options.confirm("initial_context_length", options.rope_parameters.get("original_max_position_embeddings"))
    experts = common.experts(
        options,
        options.num_local_experts,
        options.intermediate_size,
        storages=(_InterleavedExperts(),),
        gating=Gating(slope=options.get("swiglu_alpha", 1.702), limit=options.get("swiglu_limit", 7.0), offset=1.0),
        router_bias=True,
    )
    layers = [
        [common.attention(options, kind, sink_logits=True, **common.attention_biases(options)), experts]
        for kind in common.layer_types(options)
    ]
    return common.model(options, layers)
