"""Have a chat model invent prompts for `outrider train`, by sampling the user's turn of its own template."""

import argparse
import json
from pathlib import Path

from transformers import AutoTokenizer

import outrider

_MARK = "\0"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--count", type=int, default=4000, help="how many to sample; unfinished ones are dropped")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--quantization", default="none")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rendered = str(tokenizer.apply_chat_template([{"role": "user", "content": _MARK}], tokenize=False))
    opening = tokenizer.encode(rendered.partition(_MARK)[0], add_special_tokens=False)
    with outrider.LLM(args.model, quantization=args.quantization, prefill_chunk=512) as llm:
        results = llm.generate([opening] * args.count, max_tokens=args.max_tokens, temperature=1, min_p=0.01)
    texts = dict.fromkeys(result.text.strip() for result in results if result.finish_reason == "stop")
    args.output.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts if text))


if __name__ == "__main__":
    main()
