"""Reads the numbers in a text, as Python prints them and as people type them."""

import decimal
import re
import sys
import unicodedata
from decimal import Decimal

Number = int | float

_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
# Precise enough for any integer in a float's range. With no traps, 1/0 gives infinity.
_ARITHMETIC = decimal.Context(prec=400, traps=[])

# Each rewrites one family of spellings as the plain one that `_NUMBER` reads.
_REWRITES = (
    (r"[\u2010-\u2013\u2212\ufe63\uff0d]|\b[Nn]egative (?=[$\d])", "-"),
    (r"[¢£¥\u20a0-\u20bf]|\\\$|\b(?:USD|EUR|GBP|Rs\.?)(?=\d)", "$"),
    (r"(?<=\d)(?:['\u2019\u00a0\u2009\u202f]|\{,\}|\\,|,\\!)(?=\d{3}\b)", "_"),
    # A plain space may also separate two numbers, as in print(5, 100), so that case is left alone.
    (r"(?<![\d.])\d{1,3}(?:(?: \d{3}){2,9}| 0\d\d)\b", lambda m: m[0].replace(" ", "_")),
    (r"(?<!\w)_{1,2}(?=[-$\d])", ""),  # Emphasis in Markdown.
    (r"Fraction\((-?\d+), ?(\d+)\)", r"\1/\2"),
    (r"(?<=\d)(?=[¼-¾⅐-⅞]|\\[dt]?frac)", " "),
    (r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2"),
    (r"[¼-¾⅐-⅞]", lambda m: unicodedata.normalize("NFKC", m[0])),
    (r"\u2044", "/"),
    (r"⁻?[⁰¹²³⁴-⁹]+", lambda m: "^" + unicodedata.normalize("NFKC", m[0]).replace("\u2212", "-")),
    (r"(?<=\d)\*\*(?=-?\d)", "^"),
    (r"\^\{(-?\d+)\}", r"^\1"),
)

_DECIMAL = r"""
    (?: \d+ (?: (?:,\d\d){0,4} ,\d{3}(?!\d) | _\d+ )* (?: \.\d+ | \.(?=e[-+]?\d) )?
      | (?<![.\d]) \.\d+ )
    (?: e[-+]?\d+ )?
"""
_NUMBER = rf"""
    \$? (?P<sign> (?<![a-z\d)\]%-]) - | \+ )? \$?  # After a word or a number, "-" is a hyphen.
    (?<![a-z_^]) (?<!\^-) (?!(?<=\d)\d)  # The digits of float64 and m^2 are not numbers.
    (?: (?-i: nan | NaN | inf | Infinity | ∞ ) (?![a-z])
      | (?: {_DECIMAL} [-+] )? {_DECIMAL} j \b  # Complex.
      | (?P<prefixed> (?-i: 0x[0-9a-fA-F]+ | 0o[0-7]+ | 0b[01]+ ) ) \b
      | (?: (?P<whole> \d+ ) [ ] (?= \d\d?/\d\d?\b ) )?
        (?: (?P<decimal_comma>
              (?: [1-9]\d{{0,2}} (?: (?:\.\d{{3}}){{1,9}} ,\d+ | (?:\.\d{{3}}){{2,9}} )
                | (?<!\d,) (?: 0,\d+ | \d[\d_]* , (?: \d\d? | \d{{4,}} ) ) )
              (?! [,.]?\d ) )
          | (?P<decimal> {_DECIMAL} ) )
        (?: (?P<times_ten> [ ]? (?: [x\u00d7*·] | \\times | \\cdot ) [ ]? 10 )?
            \^ (?P<power> [-+]?\d+ ) )?
        (?: [ ]?/[ ]? (?P<denominator> {_DECIMAL} ) )?
        (?: [ ] (?P<scale> {"|".join(_SCALES)} ) \b )?
    )
"""


def read(text: str, after: str = "") -> list[Number | None]:
    """The numbers that directly follow the pattern `after`; None for each that is not finite."""
    for pattern, plain in _REWRITES:
        text = re.sub(pattern, plain, text)  # type: ignore[call-overload]
    matches = re.finditer(f"{after}(?x:{_NUMBER})", text, re.IGNORECASE)
    with decimal.localcontext(_ARITHMETIC):
        return [finite(_value(match)) for match in matches]


def finite(value: object) -> Number | None:
    """A real number in a float's range, or None. Within 1e-6 of a nonzero integer, it is that."""
    if isinstance(value, Decimal):
        whole = abs(float(value)) <= sys.float_info.max and value == value.to_integral_value()
        value = int(value) if whole else float(value)
    # Besides NaN and infinity, this drops integers too large for float arithmetic and JSON.
    if not (isinstance(value, int | float) and abs(value) <= sys.float_info.max):
        return None
    nearest = round(value)
    return nearest if value == 0 or (nearest and abs(value - nearest) < 1e-6) else value


def _value(match: re.Match[str]) -> Decimal | int | None:
    sign = -1 if match["sign"] == "-" else 1
    if match["prefixed"]:
        return sign * int(match["prefixed"], 0)
    if match["decimal_comma"]:
        value = Decimal(match["decimal_comma"].replace(".", "").replace(",", "."))
    elif match["decimal"]:
        value = Decimal(match["decimal"].replace(",", ""))
    else:
        return None
    if match["power"]:
        power = Decimal(match["power"])
        value = value * 10**power if match["times_ten"] else value**power
    value /= Decimal((match["denominator"] or "1").replace(",", ""))
    value += Decimal(match["whole"] or 0)
    return sign * value.scaleb(_SCALES.get((match["scale"] or "").lower(), 0))
