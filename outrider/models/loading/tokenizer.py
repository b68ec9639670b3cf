"""Loading a checkpoint's tokenizer, and checking that `transformers` read its files as they were written."""

import logging

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from outrider.errors import StartupError
from outrider.models.loading.hub import Source

log = logging.getLogger(__name__)

_BOM = "\ufeff"
_SAMPLE = "It's 12345 km to the café, isn't it?\n\n    return HTTPServer(x)"


def load_tokenizer(source: Source) -> PreTrainedTokenizerBase:
    if not source.has_tokenizer:
        raise StartupError("there is no tokenizer.json")  # transformers would make up an empty one
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=source.trusted)
    # transformers would put a template file's byte order mark at the start of every prompt.
    if isinstance(templates := tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: text.removeprefix(_BOM) for name, text in templates.items()}
    elif templates:
        tokenizer.chat_template = templates.removeprefix(_BOM)
    if type(tokenizer) is not PreTrainedTokenizerFast and (source.folder / "tokenizer.json").exists():
        _follow_file(tokenizer, source)
    return tokenizer


def _follow_file(tokenizer: PreTrainedTokenizerBase, source: Source) -> None:
    """A model's own tokenizer class takes only the vocabulary from tokenizer.json, and has its own rules."""
    written = Tokenizer.from_file(str(source.folder / "tokenizer.json"))
    written.no_padding()
    written.no_truncation()
    expected = written.encode(_SAMPLE, add_special_tokens=False).ids

    def agrees() -> bool:
        ids = tokenizer.encode(_SAMPLE, add_special_tokens=False)
        text = str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        return ids == expected and text.strip() == written.decode(ids, skip_special_tokens=False).strip()

    if not agrees():
        problem = f"transformers reads it as a {type(tokenizer).__name__}, which does not follow its tokenizer.json"
        for part in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(tokenizer.backend_tokenizer, part, getattr(written, part))
        if not agrees():
            raise StartupError(f"{problem}: check tokenizer_class in tokenizer_config.json")
        log.warning("the tokenizer of %s: %s, so the file's own rules are used", source.name, problem)
