"""Grades generated Python programs against GSM8K's answers."""

import ast
import builtins
import dataclasses
import keyword
import re
import sys
import warnings
from collections.abc import Iterator, Sequence

from sflm_jax.errors import UserError
from sflm_jax.evaluation import sandbox

TOLERANCE = 1e-3
ALLOWED_BUILTINS = "abs bool enumerate float int len max min print range round str sum"

_NUMBER = r"[-+]?\$?\d[\d,]*\.?\d*"
_PRINTED_ANSWERS = (rf"(?:answer|result)\s*(?:is|=|:)\s*({_NUMBER})", rf"####\s*({_NUMBER})")

# One script, so that the definitions and the call share a time limit. The NUL marks where the
# call's output starts. Other types are filtered inside because Monty hands a function back as
# its repr, whose address would read as a number.
_SCRIPT = """\
import math
_print, _isinstance, _readable = print, isinstance, (int, float, str)
{restrictions}
{program}
_print("\\0")
_value = {function}()
_value if _isinstance(_value, _readable) else None
"""

# Only for scoring as the paper does; safety comes from the sandbox.
_BARRED_BUILTINS = {name for name in dir(builtins) if name[0] != "_"} - {
    *ALLOWED_BUILTINS.split(),
    *keyword.kwlist,
}
_RESTRICTIONS = f"""\
def _barred(*args, _error=NameError, **kwargs):
    raise _error("the only builtins allowed are {ALLOWED_BUILTINS}")
{" = ".join(sorted(_BARRED_BUILTINS))} = _barred
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verdict:
    correct: bool
    value: int | float | None  # The program's answer.
    error: str | None  # Why there is no value.


def grade(
    completions: Sequence[str],
    answers: Sequence[str],
    *,
    function: str = "simple_math_problem",
    paper_rules: bool = True,
    seconds: float = 5.0,
) -> list[Verdict]:
    """Calls `function` of each completion's program and compares the result with its answer.

    An answer is the data set's `answer` field, which ends in `#### <number>`. Under
    `paper_rules` a program starts at its first `def`, and may use only `math` and
    `ALLOWED_BUILTINS`; without them it may use all that the sandbox has.
    """
    if isinstance(completions, str) or len(completions) != len(answers):
        raise UserError(
            f"Got {len(completions)} completions for {len(answers)} answers. "
            "Pass two lists of strings of the same length."
        )
    if not function.isidentifier():
        raise UserError(f"function={function!r} is not a name. Give one such as 'solution'.")
    golds = [_gold(answer) for answer in answers]
    scripts = [_script(completion, function, paper_rules) for completion in completions]
    outcomes = sandbox.run(scripts, seconds=seconds)
    return [_verdict(outcome, gold) for outcome, gold in zip(outcomes, golds, strict=True)]


def _script(completion: str, function: str, paper_rules: bool) -> str:
    """What the sandbox runs; for a program that cannot start, a script that raises the reason."""
    text = completion
    if fenced := re.search(r"```(?:python)?(.*?)```", text, re.DOTALL | re.IGNORECASE):
        text = fenced[1]
    from_first_def = text[max(text.find("def "), 0) :]
    preamble = text.removesuffix(from_first_def).strip()
    if paper_rules or isinstance(_parse(preamble), SyntaxError):
        text = from_first_def
    program = text.strip()

    if isinstance(tree := _parse(program), SyntaxError):
        error = tree
        program = "\n".join(program.splitlines()[: (error.lineno or 1) - 1]).strip()
        if not program or isinstance(tree := _parse(program), SyntaxError):
            return f"raise SyntaxError({str(error)!r})"
    if paper_rules and set(_imports(tree)) - {"math"}:
        return "raise ImportError('the only import allowed is math')"
    restrictions = _RESTRICTIONS if paper_rules else ""
    return _SCRIPT.format(restrictions=restrictions, program=program, function=function)


def _parse(program: str) -> ast.Module | SyntaxError:
    """CPython's reading, as Monty accepts more and blames other lines. Nothing is run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(program, "<program>", "exec")  # Unlike parsing, finds a stray return.
            return ast.parse(program)
    except SyntaxError as error:
        return error
    except (ValueError, RecursionError, MemoryError) as error:  # Bad characters, deep nesting.
        return SyntaxError(f"{type(error).__name__} while parsing")


def _imports(tree: ast.Module) -> Iterator[str | None]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def _verdict(outcome: sandbox.Outcome, gold: int | float) -> Verdict:
    value = _number(outcome.value)
    if value is None:
        value = _printed_number(outcome.printed.rpartition("\0")[2])
    if value is None:
        error = outcome.error or "The program neither returned nor printed a number."
        return Verdict(correct=False, value=None, error=error)
    # Two integers within the tolerance are equal, so one test covers both kinds.
    return Verdict(correct=abs(value - gold) <= TOLERANCE, value=value, error=None)


def _gold(answer: str) -> int | float:
    _, marker, tail = str(answer).partition("####")
    if not marker or (gold := _number(tail)) is None:
        raise UserError(
            f"The answer ending in {str(answer)[-40:]!r} has no '#### <number>'. "
            "Pass GSM8K's `answer` field unchanged."
        )
    return gold


def _printed_number(printed: str) -> int | float | None:
    for pattern in (*_PRINTED_ANSWERS, _NUMBER):
        if matches := re.findall(pattern, printed, re.IGNORECASE):
            return _number(matches[-1])
    return None


def _number(value: object) -> int | float | None:
    """A finite number, or a string's first; an int if within 1e-6 of one."""
    if isinstance(value, str) and (match := re.search(_NUMBER, value)):
        digits = match[0].replace(",", "").replace("$", "")
        try:
            value = float(digits) if "." in digits else int(digits)
        except ValueError:  # More digits than Python converts.
            return None
    # Besides NaN and infinity, this drops integers too large for float arithmetic and JSON.
    if not (isinstance(value, int | float) and abs(value) <= sys.float_info.max):
        return None
    return round(value) if abs(value - round(value)) < 1e-6 else value
