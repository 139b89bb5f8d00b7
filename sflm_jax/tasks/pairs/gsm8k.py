"""Grades Python programs and answers in prose against GSM8K's answers."""

import ast
import builtins
import dataclasses
import keyword
import re
import warnings
from collections.abc import Iterator, Sequence

from sflm_jax.errors import UserError
from sflm_jax.tasks.pairs import numerals, sandbox

FUNCTION = "simple_math_problem"
TOLERANCE = 1e-3
ALLOWED_BUILTINS = "abs bool enumerate float int len max min print range round str sum"

# What comes before a stated answer, in order of precedence. In printed output, the paper's rules.
_PRINTED_CUES = (r"(?:answer|result)\s*(?:is|=|:)\s*", r"####\s*", "")
_MARKER = r"####[\s*]*+(?!\d+[.)] +[a-z])"  # Not a numbered heading in Markdown.
_MARKUP = r"(?:[\s:*`$]|\\[(\[]|\\(?:text|textbf|mathbf)\{)*+"
_WORKING = r"(?:(?:[-+*/x\u00d7÷\d ,$()]|\.(?=\d))+= *)?"
_PROSE_CUES = (
    rf"\\boxed\{{{_MARKUP}",
    rf"(?:answer\**\s*(?:is|:)|(?-i:Answer) *=){_MARKUP}{_WORKING}",
)

# A broken program must not pass as prose. The weaker signs of code also occur in algebra.
_CODE = re.compile(r"""\bdef\s|```|"{3}|'{3}|\bprint\(|^[ \t]*(?:return|import)\b""", re.MULTILINE)
_LIKELY_CODE = re.compile(
    r"[a-z]_[a-z]|^[ \t]*(?:#|(?-i:[a-z_])\w* *[-+*/]?=)|^(?:\t| {4})", re.I | re.M
)

_FUNCTIONS_WITH_KEY = ("max", "min", "sort", "sorted")

# One script, so that the definitions and the call share a time limit. The NUL marks where the
# call's output starts. Other types are filtered inside because Monty hands a function back as
# its repr, whose address would read as a number.
_SCRIPT = """\
import math
from decimal import Decimal as _Decimal
_print, _isinstance, _readable = print, isinstance, (int, float, str, _Decimal)
{restrictions}
{program}
_print("\\0")
_value = {function}()
_value if _isinstance(_value, _readable) else None
"""

# Only for scoring as the paper does; safety comes from the sandbox.
_FORBIDDEN_BUILTINS = {name for name in dir(builtins) if name[0] != "_"} - {
    *ALLOWED_BUILTINS.split(),
    *keyword.kwlist,
}
_BARRED = "the paper's rules allow only"
_RESTRICTIONS = f"""\
def _barred(*args, _error=NameError, **kwargs):
    raise _error("{_BARRED} the builtins {ALLOWED_BUILTINS}")
{" = ".join(sorted(_FORBIDDEN_BUILTINS))} = _barred
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verdict:
    correct: bool
    value: numerals.Number | None  # The completion's answer.
    error: str | None  # Why there is no value.
    unsupported: bool = False  # The program needs something that Python has and the sandbox lacks.
    barred: bool = False  # It needs an import or builtin that the paper's rules forbid.


def grade(
    completions: Sequence[str],
    answers: Sequence[str | numerals.Number],
    *,
    function: str = FUNCTION,
    paper_rules: bool = True,
    prose: bool = True,
    seconds: float = 5.0,
) -> list[Verdict]:
    """Compares what each program's `function` returns, or what prose states, with its answer.

    An answer is a number, or a text that ends in `#### <number>`. Under `paper_rules` a program
    starts at its first `def`, and may use only `math` and `ALLOWED_BUILTINS`; without them it may
    use all that the sandbox has. Unless `prose`, every completion is taken for a program.
    """
    if isinstance(completions, str) or len(completions) != len(answers):
        raise UserError(
            f"Got {len(completions)} completions for {len(answers)} answers. "
            "Pass two lists of strings of the same length."
        )
    if not function.isidentifier():
        raise UserError(f"function={function!r} is not a name. Give one such as 'solution'.")
    golds = [gold(answer) for answer in answers]
    scripts = {
        index: _script(text, function, paper_rules)
        for index, text in enumerate(completions)
        if not prose or is_program(text, function)
    }
    outcomes = dict(zip(scripts, sandbox.run([*scripts.values()], seconds=seconds), strict=True))
    return [
        _program_verdict(outcomes[i], golds[i]) if i in outcomes else _prose_verdict(text, golds[i])
        for i, text in enumerate(completions)
    ]


def gold(answer: str | numerals.Number) -> numerals.Number:
    """The one number on the line after `####`; without that marker, the one in the whole answer."""
    whole, marker, tail = str(answer).partition("####")
    values = numerals.read(tail.strip().partition("\n")[0] if marker else whole)
    if len(values) != 1 or values[0] is None:
        raise UserError(
            f"The answer ending in {str(answer)[-40:]!r} does not give exactly one finite number. "
            "Pass a number, or a text that ends in '#### <number>', as GSM8K's `answer` field does."
        )
    return values[0]


def is_program(text: str, function: str = FUNCTION) -> bool:
    """Whether a completion is code, even broken code, and not prose."""
    if f"{function}(" in text or _CODE.search(text):
        return True
    return bool(_LIKELY_CODE.search(text)) and not stated(re.sub(r"(?<!#)# .*", "", text))


def stated(text: str) -> list[numerals.Number | None]:
    """The number that prose marks as its answer, in a list; or an empty list."""
    # GSM8K's own grader takes the first marker: what follows it is no longer the answer.
    return numerals.read(text, _MARKER)[:1] or _last(text, _PROSE_CUES)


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
        return f'raise ImportError("{_BARRED} the import of math")'
    if "key" in program:
        program = _with_lambdas_as_keys(program, tree)
    restrictions = _RESTRICTIONS if paper_rules else ""
    return _SCRIPT.format(restrictions=restrictions, program=program, function=function)


def _parse(program: str) -> ast.Module | SyntaxError:
    """Parses with CPython, since Monty accepts more and reports other lines. Nothing is run."""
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


def _with_lambdas_as_keys(program: str, tree: ast.Module) -> str:
    """Monty cannot pass a method as a value, so `key=d.get` becomes `key=lambda x: d.get(x)`."""
    keys = [
        argument
        for call in ast.walk(tree)
        if isinstance(call, ast.Call)
        and getattr(call.func, "id", getattr(call.func, "attr", "")) in _FUNCTIONS_WITH_KEY
        for argument in call.keywords
        if argument.arg == "key" and isinstance(argument.value, ast.Attribute)
    ]
    try:
        for key in keys:
            key.value = ast.parse(f"lambda _x: {ast.unparse(key.value)}(_x)", mode="eval").body
        return ast.unparse(tree) if keys else program
    except RecursionError:
        return program


def _program_verdict(outcome: sandbox.Outcome, gold: numerals.Number) -> Verdict:
    returned = outcome.value
    values = numerals.read(returned) if isinstance(returned, str) else [numerals.finite(returned)]
    if not values or values[0] is None:
        # In printed output a space separates numbers; in prose it may group digits.
        printed = re.sub(r"(?<=\d) (?=\d{3})", "  ", outcome.printed.rpartition("\0")[2])
        values = _last(printed, _PRINTED_CUES)
    error = outcome.error or "The program neither returned nor printed a number."
    verdict = _verdict(values, gold, error)
    return dataclasses.replace(verdict, unsupported=outcome.unsupported, barred=_BARRED in error)


def _prose_verdict(text: str, gold: numerals.Number) -> Verdict:
    values = stated(text) or numerals.read(text.rpartition("####")[2])[-1:]
    return _verdict(values, gold, "The text holds no program, and no number as its answer.")


def _verdict(values: list[numerals.Number | None], gold: numerals.Number, error: str) -> Verdict:
    """The verdict on the first of `values`, or `error` if that is no number."""
    if not values or (value := values[0]) is None:
        return Verdict(correct=False, value=None, error=error)
    # GSM8K's answers are whole. For a tiny one, the paper's tolerance would accept even zero.
    tolerance = min(TOLERANCE, max(abs(gold) / 10, 1e-6)) if gold else TOLERANCE
    return Verdict(correct=abs(value - gold) <= tolerance, value=value, error=None)


def _last(text: str, cues: Sequence[str]) -> list[numerals.Number | None]:
    """The last number after the first of `cues` that has one, in a list; or an empty list."""
    return next(filter(None, (numerals.read(text, cue) for cue in cues)), [])[-1:]
