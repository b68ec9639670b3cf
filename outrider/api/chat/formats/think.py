"""<think>...</think>, as most reasoning models write it."""

from outrider.api.chat.formats.base import ReasoningFormat

THINK = ReasoningFormat(
    names=(
        "deepseek_r1",
        "deepseek_v3",
        "deepseek_v4",
        "deepseek_v41",
        "glm45",
        "glm47",
        "granite_thinking_parser",
        "holo2",
        "kimi_k2",
        "mimo",
        "minimax_m2",
        "nemotron_v3",
        "olmo3",
        "poolside_v1",
        "qwen3",
        "step3",
        "step3p5",
    ),
    start="<think>",
    end="</think>",
)
