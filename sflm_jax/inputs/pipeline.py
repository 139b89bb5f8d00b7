"""Adjusts a tokenizer's pipeline so that it adds nothing to a text and keeps all that it can.

No edit changes the ids of a text that the tokenizer as saved gives back unchanged.
"""

import json
from collections.abc import Iterator
from typing import Any

from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    piece_normalizers,
    pre_tokenizers,
)

HIDDEN = "\ufdd0"
"""Follows a hidden token's spelling. Unicode reserves it for a program's internal use."""


def hide_special_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """A copy with its special tokens renamed, so that the model finds none of them in a text."""
    saved = json.loads(tokenizer.to_str())
    model, hidden = saved["model"], {}
    for token in saved["added_tokens"]:
        if token["special"]:
            name = token["content"]
            hidden[name] = token["content"] = name + HIDDEN
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden.get(piece, piece): n for piece, n in model["vocab"].items()}
    else:
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]
    return Tokenizer.from_str(json.dumps(saved))


def keep_edges(tokenizer: Tokenizer) -> bool:
    """Stops it from stripping a text or putting a space first. Returns whether it put one."""
    prepended = False
    for step in _steps(tokenizer.normalizer):
        if isinstance(step, normalizers.Strip):
            step.strip_left = step.strip_right = False
        elif isinstance(step, normalizers.Prepend) and step.prepend in (" ", "▁"):
            prepended, step.prepend = True, ""
    spaces = tokenizer.piece_normalizer
    if isinstance(spaces, piece_normalizers.PrefixSpace):
        prepended, tokenizer.piece_normalizer = True, None
    elif isinstance(spaces, piece_normalizers.Metaspace):
        prepended |= spaces.prepend != "never"
        spaces.prepend, spaces.whitespace_match = "never", "only_space"
    return prepended


def keep_words_whole(tokenizer: Tokenizer) -> None:
    """Has BERT write "don't" as don ##' ##t, since don ' t would come back with spaces."""
    bert = isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
    if not (bert and isinstance(tokenizer.model, models.WordPiece)):
        return
    splits: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.WhitespaceSplit()]
    if getattr(tokenizer.decoder, "cleanup", False):  # It joins these marks to the word before.
        splits.append(pre_tokenizers.Split(Regex(r"[.,!?](?=[.,!?]*$)")))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    for step in _steps(tokenizer.normalizer):
        if isinstance(step, normalizers.BertNormalizer):
            step.handle_chinese_chars = False


def passes_bytes_through(tokenizer: Tokenizer) -> bool:
    """Whether a byte-level model gets every byte of a text, and its decoder gives them back."""
    only_splits = all(
        isinstance(step, pre_tokenizers.Digits | pre_tokenizers.Split)
        and getattr(step, "behavior", None) != "removed"
        for step in _steps(tokenizer.pre_tokenizer)
    )
    model = tokenizer.model
    return (
        only_splits
        and not (tokenizer.normalizer or tokenizer.piece_normalizer)
        and isinstance(tokenizer.decoder, decoders.ByteLevel)
        and isinstance(model, models.BPE)
        and not (model.continuing_subword_prefix or model.end_of_word_suffix)
    )


def _steps(component: Any) -> Iterator[Any]:
    if isinstance(component, normalizers.Sequence | pre_tokenizers.Sequence):
        for index in range(len(component)):
            yield from _steps(component[index])
    elif component is not None:
        yield component
