import dataclasses
import json
import math
import re
from pathlib import Path

import pytest

from sflm_jax.errors import UserError
from sflm_jax.tasks.pairs.gsm8k import grade

DATA = Path(__file__).parents[3] / "shared" / "data"


def read_rows(name):
    if not (DATA / name).exists():
        pytest.skip(f"{DATA / name} is absent")
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


def program(body):
    return "def simple_math_problem():\n    " + body.replace("\n", "\n    ")


def verdict(completion, answer="#### 7", **options):
    return grade([completion], [answer], **options)[0]


def plain_python(code, function="simple_math_problem"):
    namespace = {"math": math}
    exec(code, namespace)
    return namespace[function]()


def test_real_programs_get_the_values_and_verdicts_of_plain_python():
    rows = read_rows("programs/gsmhardv2.jsonl")
    codes = [row["code"] for row in rows]
    # Every other target is moved, so that both verdicts occur.
    golds = [row["target"] + index % 2 for index, row in enumerate(rows)]
    answers = [f"#### {gold:f}" for gold in golds]
    values = [plain_python(code, "solution") for code in codes]

    verdicts = grade(codes, answers, function="solution", paper_rules=False)
    assert [v.value for v in verdicts] == pytest.approx(values, rel=0, abs=1e-6)
    assert [v.correct for v in verdicts] == [
        abs(value - gold) <= 1e-3 for value, gold in zip(values, golds, strict=True)
    ]
    by_paper = grade(codes, answers, function="solution")
    assert [a != b for a, b in zip(verdicts, by_paper, strict=True)] == [
        "import datetime" in code for code in codes
    ]


def test_every_real_answer_is_read():
    answers = [row["answer"] for row in read_rows("gsm8k/test.jsonl")]
    programs = [program("return " + answer.split()[-1].replace(",", "")) for answer in answers]
    assert all(v.correct for v in grade(programs, answers))


def test_real_worked_answers_are_right_for_their_own_question_only():
    answers = [row["answer"] for row in read_rows("gsm8k/test.jsonl")]
    numbers = [int(answer.split()[-1].replace(",", "")) for answer in answers]
    assert all(v.correct for v in grade(answers, answers))
    assert [v.value for v in grade(answers, numbers)] == numbers
    assert not any(v.correct for v in grade(answers, [number + 1 for number in numbers]))


@pytest.mark.parametrize(
    "text",
    [
        "7",
        "She had 3 and got 4, so she has $7.00.",
        "x = 3 + 4\n#### 7\nNext, 5 + 4\n#### 9",
        "x = 3 + 4\nThe answer is 3 + 4 = 7, after 2 steps.",
        "**Answer:** 7 eggs in 2 days",
        r"So $\boxed{7}$ in 2 days.",
    ],
)
def test_prose_is_graded_unless_only_programs_count(text):
    assert verdict(text, 7).correct
    assert not verdict(text, "8").correct
    assert not verdict(text, 7, prose=False).correct


@pytest.mark.parametrize(
    "text",
    [
        program("return eggs") + "\n#### 7",
        "df simple_math_problem(): 7",
        "def other(:\n  # The answer is 7",
        "    eggs = 3\n    return 7",
        "result = 7",
        "eggs = 3 +\n# The answer is 7",
        "total_eggs 7",
        "```\n7\n```",
        "print(7",
    ],
)
def test_a_number_in_broken_code_is_no_answer(text):
    assert verdict(text).value is None


def test_programs_that_only_the_sandbox_cannot_run_are_told_from_mistakes():
    valid = [
        "from fractions import Fraction\nreturn int(Fraction(14, 2))",
        "from collections import OrderedDict\nreturn 7",
        "a = [1, 7]\ndel a[0]\nreturn a[0]",
        "get = {1: 7}.get\nreturn get(1)",
        "return 7 * callable(len)",
    ]
    mistakes = ["import egg", "from math import egg", "[].egg()", "math.egg", "egg", "None.get"]
    assert [plain_python(program(body)) for body in valid] == [7] * len(valid)
    programs = [program(body) for body in valid + mistakes]
    verdicts = grade(programs, [7] * len(programs), paper_rules=False)
    assert [v.unsupported for v in verdicts] == [True] * len(valid) + [False] * len(mistakes)


def test_a_returned_decimal_is_a_number():
    body = "import decimal\nreturn decimal.Decimal('3.5') * 2"
    assert verdict(program(body), paper_rules=False).value == 7


IDIOMS = [
    "d = {3: 9, 5: 1, 4: 2}\na = [*d]\na.sort(key=d.get)\nreturn max(d, key=d.get) * 10 + a[0]",
    "'''Tom has $5, a \"def \" and a \\d.\nHow many?'''\nresult = 5 * 3  # so\nreturn result",
    "return math.ceil(7 / 2) + math.floor(-7 / 2) + math.sqrt(2) * math.pi",
    "return math.gcd(12, 18) + math.lcm(4, 6) + math.comb(9, 4) + math.factorial(25)",
    "return math.log(8, 2) + math.pow(1.05, 10) + math.exp(1) + math.tan(math.radians(30))",
    "import math as m\nfrom math import ceil\nreturn ceil(m.e)",
    "return round(2.5) + round(3.5) * 10 + round(-0.5) + round(1250, -2)",
    "return round(2.675, 2) + round(0.125, 2)",
    "return -7 // 2 * 100 + -7 % 3 * 10 + 7 % -3",
    "return 7.5 // 2 + -7.5 % 2 + 1 // 0.1 + 1 % 0.1",
    "return 2**100 // 3 + int(-3.9)",
    "return 2**-2 + 10**20 / 3 % 7 + 8 ** (1 / 3)",
    "n, days = 1, 0\nwhile n < 1000:\n    n *= 1.5\n    days += 1\nreturn days",
    "for i in range(9, 0, -2):\n    if i < 4:\n        break\nelse:\n    i = 0\nreturn i",
    "return float(f'{2 / 3:.2f}') + len(f'{1234567.891:,.1f} {5:>4} {0.1 + 0.2} {1e16}')",
    "return float('%.1f' % 2.25) + float('{:.1f}'.format(0.35)) + int(str(120)[::-1])",
    "return sum([i * x for i, x in enumerate([3, 4, 5], 1) if x != 4])",
    "return sum(v for v in {k: k * k for k in range(5)}.values()) + len({1, 1.0, 2})",
    "a = [3, 1, 2]\na.sort()\na.append(9)\na[0] += 4\nreturn max(a[:-1]) - min(a, key=abs)",
    "return True + (1 < 2 < 3) + (0 or 5) + abs(-2) + bool([]) + (3 if 0.1 + 0.2 == 0.3 else 4)",
    "def f(n: int) -> int:\n    return n * f(n - 1) if n else 1\nreturn f(10)",
    "x = 6 / 2\nreturn int(x) if x.is_integer() else -1",
    "list, id = [1, 2], 3\nreturn sum(list) + id",
]


def test_idioms_give_the_values_of_plain_python(recwarn):
    programs = [program(body) for body in IDIOMS]
    values = [v.value for v in grade(programs, ["#### 0"] * len(programs))]
    assert not recwarn
    assert values == [plain_python(code) for code in programs]


@pytest.mark.parametrize(
    "body",
    [
        "return 1 / 0",
        "return eggs",
        "x += 1",
        "sum = sum([1])",
        "return [1][1]",
        "return 'a' + 1",
        "return range(2.0)",
        "return math.sqrt(-1)",
        "return 10.0**400",
        "return int('1.5')",
        "return 5(3)",
    ],
)
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_mistakes_raise_what_plain_python_raises(body):
    result = verdict(program(body))
    assert (result.correct, result.value) == (False, None)
    with pytest.raises(Exception) as raised:
        plain_python(program(body))
    assert result.error.startswith(raised.typename)


@pytest.mark.parametrize("paper_rules", [True, False])
@pytest.mark.parametrize(
    "layout",
    [
        "Here it is: {}",
        "Try def this\n```Python\n{}\n```\n```\nreturn 8\n```",
        "{}\nThat is all, folks!\nreturn 8",
        "{}\n    x = (1 +\n    2",
        "{}\nreturn 8",
    ],
)
def test_the_program_is_found_among_other_text(layout, paper_rules):
    assert verdict(layout.format(program("return 7")), paper_rules=paper_rules).correct


@pytest.mark.parametrize(
    ("completion", "error"),
    [
        ("", "no program"),
        ("def other():\n    return 7", "NameError"),
        ("def simple_math_problem(:\n    return 7", "SyntaxError"),
        (program("return 7 +"), "SyntaxError"),
        (program("return 7\0"), "SyntaxError"),
        (program("return '\ud800'"), "SyntaxError"),
        (program("return " + "-" * 100_000 + "7"), "SyntaxError"),
        (program("return " + "1+" * 100_000 + "7"), "SyntaxError"),
        (program("print(7)\n1 / 0"), "ZeroDivisionError"),
        (program("pass") + "\nprint(7)", "neither returned nor printed"),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_a_broken_program_is_wrong_and_says_why(completion, error):
    result = verdict(completion)
    assert (result.correct, result.value) == (False, None)
    assert error in result.error


@pytest.mark.parametrize(
    "body",
    [
        "return sorted([9, 7])[0]",
        "import itertools\nreturn 7",
        "from itertools import chain\nreturn 7",
        "try:\n    1 / 0\nexcept ZeroDivisionError:\n    return 7",
    ],
)
def test_the_papers_rules_bar_other_builtins_and_imports(body):
    assert not verdict(program(body)).correct
    assert verdict(program(body)).barred or "except" in body
    assert verdict(program(body), paper_rules=False).correct


@pytest.mark.parametrize(
    ("body", "value"),
    [
        ("return True", 1),
        ("return 6.9999999", 7),
        ("return 6.5", 6.5),
        ("return 'costs $1,234.50, not 9'", 1234.5),
        ("return '-$3.'", -3),
        ("print(8)\nreturn 0", 0),
        ("print('Result: 1, ANSWER is 2 #### 3 or 4')", 2),
        ("print('1 #### 2 #### 3 or 4')\nreturn 'none'", 3),
        ("print(1, 2.5)\nreturn float('nan')", 2.5),
        ("return float('inf')", None),
        ("print(5 / 100000)", 5e-05),
        ("print(5 / 10**8)", 5e-08),
        ("return '3/4 of 8'", 0.75),
        ("print('Days 3-5')", 5),
        ("print('Step 1:', float('inf'))", None),
        ("return [7]", None),
        ("return simple_math_problem", None),
        ("return 10**5000", None),
        ("return '9' * 5000", None),
    ],
)
def test_the_value_is_what_was_returned_or_else_printed(body, value):
    saved = json.loads(json.dumps(dataclasses.asdict(verdict(program(body)))))
    assert repr(saved["value"]) == repr(value)


@pytest.mark.parametrize(
    ("value", "gold", "correct"),
    [
        (7.0009, "7", True),
        (7.0011, "7", False),
        (-1200, "-1,200", True),
        (10**17 + 1, 10**17, False),
        (0.0009, "0", True),
        (5e-05, "5e-05", True),
        (0, "5e-05", False),
    ],
)
def test_the_tolerance_is_absolute_except_for_tiny_answers(value, gold, correct):
    assert verdict(program(f"return {value}"), f"3 + 4\n#### {gold}").correct is correct


@pytest.mark.parametrize(
    ("answers", "options", "message"),
    [
        ([], {}, "1 completions for 0 answers"),
        (["3 + 4 = 7"], {}, "#### <number>"),
        (["#### 3:30"], {}, "exactly one"),
        ([float("nan")], {}, "finite"),
        (["#### 7"], {"function": "f()"}, "not a name"),
        (["#### 7"], {"seconds": 0}, "time limit"),
    ],
)
def test_bad_input_is_refused(answers, options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        grade([program("return 7")], answers, **options)


def test_an_answer_is_found_in_markup_and_beside_other_numbers():
    texts = {
        r"\boxed{70,\!000}": 70_000,
        r"The answer is \(18\) dollars in 7 days.": 18,
        r"$\boxed{\text{18}}$ after 7 days": 18,
        "The answer is 18. 2 + 3 = 5": 18,
        "#### 1. Eggs left\n9\n#### 2. Money\n\\boxed{18}": 18,
        "Answer = 18 of 20": 18,
        "Total = 5 + 3 = 8\nSo she has 8 apples.": 8,
        "The answer is _18_": 18,
        "def simple_math_problem(): print(1, 250, 750)": 750,
    }
    verdicts = grade([*texts], [*texts.values()])
    assert [verdict.value for verdict in verdicts] == [*texts.values()]
