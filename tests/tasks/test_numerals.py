import random
from decimal import Decimal
from fractions import Fraction

import pytest

from sflm_jax.tasks.pairs.numerals import read

MINUS, TIMES = "\N{MINUS SIGN}", "\N{MULTIPLICATION SIGN}"
SPELLINGS = {
    5e-5: ["5e-05", "5E-5", "5.e-05", ".00005", f"5 {TIMES} 10⁻⁵", r"5\times10^{-5}", "5*10**-5"],
    0.5: [".5", "$.50", "1/2", "1 / 2", "½", r"\frac{1}{2}", "Fraction(1, 2)", "0,5", "0,500"],
    -0.75: ["-3/4", "-.75", f"{MINUS}¾", "Fraction(-3, 4)", "Decimal('-0.75')", "x=-0.75"],
    2.5: ["2 1/2", "2½", r"2\frac{1}{2}", "2.5%", "2,50 €", "np.float64(2.5)", "2.5 m²", "2.5kg"],
    -5: ["-$5", "$-5", f"{MINUS}£5", "\N{EN DASH}5", "(-5)", "negative 5", "-5.", "-0b101"],
    5: ["+5", "- 5", "so--5", "page-5", "so...5", "5th", "US$5", "Rs.5", "**5**", "是5", "٥"],  # noqa: RUF001
    1234.5: ["1,234.50", "1.234,5", "1_234.5", "1'234.5", "1\u202f234,5", "1{,}234.5"],
    1_200_000: ["1,200,000", "12,00,000", "1.200.000", "1 200 000", "1.2 Million", "1.2e+6"],
    1000: ["1 000", "10^3", "10³", "0x3e8", "1E+3", "Nan has 1,000 in finance"],
    10**30 + 1: [str(10**30 + 1), f"{10**30 + 1:,}"],
    None: ["inf", "-inf", "nan", "Decimal('NaN')", "1/0", "1e999", "(1+2j)", "9^99999999999"],
}


@pytest.mark.parametrize("value", SPELLINGS)
def test_every_spelling_is_one_number(value):
    assert {text: read(text) for text in SPELLINGS[value]} == {t: [value] for t in SPELLINGS[value]}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("10-3=7", [10, 3, 7]),
        ("3\N{EN DASH}5 days, 20%-5, (1)-2, $9-$4", [3, 5, 20, 5, 1, 2, 9, 4]),
        ("[1, 200] 1,2,3", [1, 200, 1, 2, 3]),
        ("5 100", [5, 100]),
        ("It is 4.Then 5, or 6.", [4, 5, 6]),
        ("<<48/2=24>>24", [24, 24, 24]),
        ("2 eggs at 3 each", [2, 3]),
    ],
)
def test_neighbours_stay_apart(text, values):
    assert read(text) == values


def test_what_python_prints_is_read_back():
    rng = random.Random(0)
    for _ in range(300):
        real = rng.uniform(-1, 1) * 10.0 ** rng.randint(-20, 20)
        whole, ratio = rng.randint(-(10**12), 10**12), Fraction(rng.randint(-999, 999), 997)
        texts = {repr(real): real, f"{real:.17E}": real, repr(Decimal(real)): real}
        texts |= {f"{whole:{style}}": whole for style in ("", ",", "_", "+", "#x", "#o", ",.2f")}
        texts |= {str(ratio): float(ratio), repr(ratio): float(ratio)}
        for text, value in texts.items():
            near = pytest.approx(value, rel=1e-15, abs=1e-6 if abs(value) > 0.5 else 0)
            assert read(f"So {text}.") == [near], text
