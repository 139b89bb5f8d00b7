"""Edits a parsed tokenizer.json so that it adds nothing to a text and loses as little as it can.

No edit changes the ids of a text that the unedited tokenizer decodes back to itself.
"""

from collections.abc import Collection

from sflm_jax.inputs.tokenizer_versions import Json, steps

HIDDEN = "\ufdd0"  # Ends a hidden token's spelling. Unicode reserves it for internal use.


def hide_special_tokens(saved: Json, others: Collection[str]) -> None:
    """Renames the special tokens and `others`, so that the model finds none of them in a text."""
    model, added = saved["model"], saved.get("added_tokens", [])
    names = [*others, *(token["content"] for token in added if token["special"])]
    hidden = {name: name + HIDDEN for name in names}
    for token in added:
        token["content"] = hidden.get(token["content"], token["content"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden.get(piece, piece): n for piece, n in model["vocab"].items()}
    else:
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]


def keep_edges(saved: Json) -> bool:
    """Stops the tokenizer from stripping a text or prepending a space. Says if it prepended one."""
    prepended = False
    for step in steps(saved.get("normalizer")):
        if step["type"] == "Strip":
            step["strip_left"] = step["strip_right"] = False
        elif step["type"] == "Prepend" and step["prepend"] in (" ", "▁"):
            prepended, step["prepend"] = True, ""
    splits = list(steps(saved.get("pre_tokenizer")))
    for step in splits:
        if step["type"] == "ByteLevel":
            prepended |= step.get("add_prefix_space", False)
            step["add_prefix_space"] = False
        elif step["type"] == "Metaspace":
            by_default = "always" if step.pop("add_prefix_space", True) else "never"
            prepended |= step.get("prepend_scheme", by_default) != "never"
            step["prepend_scheme"] = "never"
    if [step["type"] for step in splits[:2]] == ["WhitespaceSplit", "Metaspace"]:
        saved["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splits[1:]}
    return prepended


def keep_words_whole(saved: Json) -> None:
    """Makes BERT write "don't" as don ##' ##t, since don ' t would decode with spaces."""
    model, kinds = saved["model"], [step["type"] for step in steps(saved.get("pre_tokenizer"))]
    is_wordpiece = "continuing_subword_prefix" in model and "merges" not in model
    if kinds != ["BertPreTokenizer"] or not is_wordpiece:
        return
    splits: list[Json] = [{"type": "WhitespaceSplit"}]
    if (saved.get("decoder") or {}).get("cleanup"):  # It joins these marks to the previous word.
        marks = {"Regex": r"[.,!?](?=[.,!?]*$)"}
        splits.append({"type": "Split", "pattern": marks, "behavior": "Isolated", "invert": False})
    saved["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splits}
    for step in steps(saved.get("normalizer")):
        if step["type"] == "BertNormalizer":
            step["handle_chinese_chars"] = False


def passes_bytes_through(saved: Json) -> bool:
    """Whether a byte-level BPE gets every byte of a text, and its decoder gives them back."""
    model, splits = saved["model"], list(steps(saved.get("pre_tokenizer")))
    return (
        {step["type"] for step in splits} - {"Digits", "Split"} == {"ByteLevel"}
        and all(step.get("behavior") != "Removed" for step in splits)
        and not any(steps(saved.get("normalizer")))
        and [step["type"] for step in steps(saved.get("decoder"))] == ["ByteLevel"]
        and "merges" in model
        and not (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"))
    )
