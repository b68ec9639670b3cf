"""Hints for a flag or config key that Outrider does not have. Most are vLLM's or llama.cpp's, or misspelt."""

import re
from collections.abc import Collection

from outrider.errors import hint

_DRAFTER = "--draft, with a draft model, a head, ngram or lookahead"

_EQUIVALENTS = {
    "--model -m -hf --hf-repo": "the argument MODEL, a hub name or a folder of safetensors",
    "--speculative-config -sc": f"{_DRAFTER}; the draft length adapts, and --max-draft-len caps it",
    "--speculative-model --spec-model --spec-method --draft-model": _DRAFTER,
    "--spec-type --spec-draft-model --model-draft -md --hf-repo-draft -hfd": _DRAFTER,
    "--num-speculative-tokens --spec-tokens --spec-draft-n-max --draft-max --draft-n": (
        "--max-draft-len to cap the draft length, which adapts, or --draft-len-schedule to fix it"
    ),
    "--spec-draft-device --device-draft -devd --gpu-layers-draft --n-gpu-layers-draft -ngld": "--draft-device",
    "--enable-lora --lora-modules": "--lora FOLDER_OR_NAME, which merges one adapter into the model for all requests",
    "-q": "--quantization",
    "--ctx-size -c": "--max-model-len for a request, and --kv-cache-tokens for the pool that all share",
    "--kv-cache-memory-bytes --num-gpu-blocks-override": "--kv-cache-tokens",
    "--cache-type-k --cache-type-v -ctk -ctv": "--kv-cache-dtype fp8, which needs a GPU",
    "--parallel -np": "--max-num-seqs",
    "--max-num-queued-reqs": "--max-waiting",
    "--shutdown-timeout": "--drain-timeout",
    "--no-enable-prefix-caching": "a new cache_salt in each request, which then shares no prefix",
    "--max-num-batched-tokens --ubatch-size -ub --batch-size -b": "--prefill-chunk, which counts prompt tokens only",
    "--context-shift": "--attention-window",
    "--n-gpu-layers --gpu-layers -ngl": "--device, which places the whole model",
    "-tp --split-mode -sm --tensor-split -ts": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-t": "--threads",
    "--alias -a": "--served-model-name",
    "--chat-template-file": "--chat-template",
    "--reasoning-format": "--reasoning-parser, if the chat template does not show the format",
    "--uvicorn-log-level --disable-log-requests --disable-uvicorn-access-log --log-verbosity -lv": "--log-level",
    "--api-key-file": "--api-key, or its environment variable",
    "--download-dir": "the environment variable HF_HUB_CACHE",
    "--hf-token -hft": "the environment variable HF_TOKEN",
}
_NEEDLESS = {
    "--dtype": "weights keep the checkpoint's own precision, unless --quantization is int8",
    "--enable-prefix-caching --cache-prompt": "prefixes are cached wherever the model allows it",
    "--max-lora-rank": "--lora takes an adapter of any rank",
    "--enable-chunked-prefill": "prompts are always read in chunks",
    "--cont-batching -cb": "batching is always continuous",
    "--enable-prompt-tokens-details": "usage always has cached_tokens",
    "--enable-log-requests": "calls are logged by default",
    "--scheduling-policy": "requests are always ordered by priority, and then by arrival",
    "--distributed-executor-backend": "workers always run on Ray",
    "--guided-decoding-backend --structured-outputs-config": "structured output needs no setting",
    "--enable-reasoning": "the format of reasoning is read from the chat template",
    "--jinja": "the chat template is always used",
    "--metrics": "/metrics is always served",
    "--flash-attn -fa --attention-backend": "the kernels follow from the device",
}
_LACKING = {
    "--max-loras --max-cpu-loras": "switching between adapters; --lora merges one into the model",
    "--lora-scaled": "scale for --lora; change lora_alpha in the adapter's adapter_config.json",
    "--calculate-kv-scales": "scales for its FP8 KV cache",
    "--pipeline-parallel-size -pp": "pipeline parallelism",
    "--enable-expert-parallel -ep": "expert parallelism",
    "--cpu-offload-gb --swap-space --cpu-moe --n-cpu-moe": "offloading",
    "--limit-mm-per-prompt --mmproj": "images or audio",
    "--embedding --embeddings --rerank --reranking": "embeddings or reranking",
}
_REQUEST_FIELDS = {
    "--n-predict --predict": "max_tokens",
    "--temp --temperature": "temperature",
    "--top-k": "top_k",
    "--top-p": "top_p",
    "--seed -s": "seed",
    "--reasoning-budget": "thinking_token_budget",
    "--default-chat-template-kwargs --chat-template-kwargs": "chat_template_kwargs",
}

_ADVICE = {
    flag: f"; {opening} {text}"
    for opening, table in [("use", _EQUIVALENTS), ("leave it out:", _NEEDLESS), ("Outrider has no", _LACKING)]
    for flags, text in table.items()
    for flag in flags.split()
}
_NEGATIVE = re.compile(r"-*no[-_]")
_FLAG = re.compile(r"--([\w-]+)")


def flag_hint(flag: str, known: Collection[str]) -> str:
    """Returns the end of the error message about `flag`, which suggests only flags that are `known`."""
    advice = _advice(flag.replace("_", "-").partition(".")[0], known)  # vLLM takes underscores, and --flag.key
    return advice or (_nearest(flag, known) if flag.startswith("--") else "")


def key_hint(key: str, known: Collection[str]) -> str:
    """Like `flag_hint`, for a config file, whose keys are the flags without their dashes."""
    advice = _advice(_as_flag(key), [*map(_as_flag, known)]).replace("the argument MODEL", "model")
    return _FLAG.sub(lambda flag: flag[1].replace("-", "_"), advice) or _nearest(key, known)


def _nearest(name: str, known: Collection[str]) -> str:
    """vLLM has a --no-x for each --x. It means the opposite, so --x is never suggested for it."""
    is_negative = bool(_NEGATIVE.match(name))
    return hint(name, [each for each in known if bool(_NEGATIVE.match(each)) == is_negative])


def _advice(flag: str, known: Collection[str]) -> str:
    """The tables are about starting an engine, so their advice is given only by commands that have --draft."""
    advice = _ADVICE.get(flag, "")
    for flags, field in _REQUEST_FIELDS.items():
        if flag in flags.split():
            advice = f"; use {_as_flag(field)}" if _as_flag(field) in known else f"; use {field} in each request"
    return advice if all(f"--{name}" in known for name in ["draft", *_FLAG.findall(advice)]) else ""


def _as_flag(key: str) -> str:
    return "--" + key.replace("_", "-")
