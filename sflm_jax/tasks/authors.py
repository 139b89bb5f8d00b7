"""Which task an authors' checkpoint was trained on, according to its config."""

from typing import Any

from sflm_jax.tasks import Codec, task_from
from sflm_jax.tasks.provenance import Provenance
from sflm_jax.tasks.sudoku.codec import SudokuCodec

_CLUES = {"easy": 40, "medium": 35, "hard": 30}


def training_data(config: Any) -> tuple[Codec, dict[str, Any], Provenance]:
    """The model's codec, the settings that reproduce its data (if any), and its provenance."""
    tokenizer, length = config["data.tokenizer_name_or_path"], config["model.length"]
    if tokenizer == "sudoku":
        return _sudoku(config, SudokuCodec(size=9, in_place=False, length=length))
    is_pairs = "gsm" in str(config["data.train"]).lower()
    values = {
        "data.task": "pairs" if is_pairs else "text",
        "data.tokenizer": "openai-community/gpt2" if tokenizer == "gpt2" else tokenizer,
        "data.length": length,
        "data.separator": config.get("data.separator", "\\n"),  # A backslash and an n.
    }
    # They hold out 1% of TinyGSM's rows at random, which is not our split.
    return task_from(values).codec(), {}, Provenance(unsplit=["tinygsm"] * is_pairs)


def _sudoku(config: Any, codec: SudokuCodec) -> tuple[Codec, dict[str, Any], Provenance]:
    values = {
        "data.task": "sudoku",
        "data.seed": config.get("data.data_seed"),
        "data.sudoku.size": 9,
        "data.sudoku.clues": _CLUES.get(config.get("data.difficulty")),
        "data.sudoku.train_puzzles": config.get("data.num_train"),
        "data.sudoku.validation_puzzles": config.get("data.num_valid"),
    }
    # A model of another length than the layout's cannot have been trained on their puzzles.
    if None in values.values() or codec.length != SudokuCodec(size=9, in_place=False).length:
        return codec, {}, Provenance()
    return codec, values, Provenance(unhashed=task_from(values), complete=True)
