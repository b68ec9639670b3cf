"""All the formats. If several fit a template or share a name, the first one is used."""

from outrider.api.chat.formats.deepseek import DEEPSEEK_V3, DEEPSEEK_V4, DEEPSEEK_V31, DEEPSEEK_V32, DEEPSEEK_V41
from outrider.api.chat.formats.gemma4 import GEMMA4, GEMMA4_REASONING
from outrider.api.chat.formats.glm import GLM
from outrider.api.chat.formats.granite import GRANITE, GRANITE_REASONING
from outrider.api.chat.formats.harmony import HARMONY, HARMONY_REASONING
from outrider.api.chat.formats.hermes import HERMES
from outrider.api.chat.formats.llama3 import LLAMA3
from outrider.api.chat.formats.mistral import MISTRAL, MISTRAL_LIST, MISTRAL_REASONING
from outrider.api.chat.formats.qwen_xml import QWEN_XML
from outrider.api.chat.formats.seed import SEED, SEED_REASONING
from outrider.api.chat.formats.think import THINK

TOOL_FORMATS = (
    QWEN_XML,
    GLM,
    HERMES,
    SEED,
    LLAMA3,
    MISTRAL,
    MISTRAL_LIST,
    GRANITE,
    GEMMA4,
    HARMONY,
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    DEEPSEEK_V32,
    DEEPSEEK_V4,
    DEEPSEEK_V41,
)
REASONING_FORMATS = (THINK, SEED_REASONING, MISTRAL_REASONING, GRANITE_REASONING, GEMMA4_REASONING, HARMONY_REASONING)
