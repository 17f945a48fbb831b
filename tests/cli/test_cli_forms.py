"""Known systems in every form that the manual lists are read rightly, or refused with a flag that works."""

import bz2
import gzip
import lzma
import random
import re
from typing import NamedTuple

import numpy as np
from texts import read_system

from tcsolve.io.errors import InputError

TITLES = [
    "Stiffness",
    "Matrix A",
    "Case 1",
    "Run 7, in kN",
    "      K",
    "Loads{0}kN",
    "{0}Stiffness",
    "K{0}{0}",
]
HEADERS = {
    "words": lambda n: [f"c{j}" for j in range(n)],
    "pandas": lambda n: [str(j) for j in range(n)],
    "R": lambda n: [f"V{j + 1}" for j in range(n)],
    "years": lambda n: [str(2020 + j) for j in range(n)],
}
INDEXES = {
    "from 0": lambda n: [str(i) for i in range(n)],
    "from 1": lambda n: [str(i + 1) for i in range(n)],
    "quoted": lambda n: [f'"{i + 1}"' for i in range(n)],
    "words": lambda n: [f"eq{i}" for i in range(n)],
    "dates": lambda n: [f"2024-03-{i + 10}" for i in range(n)],
    "filtered": lambda n: [str((7 + 5 * i) % 13) for i in range(n)],
}
SPELLINGS = [
    lambda value: f"{value:.17g}",
    lambda value: f"{value:.17g}",
    repr,
    lambda value: f"{value:.16E}".replace("E", "D"),
    lambda value: f"{value:.17g}".replace("-", "−"),
    lambda value: f"{value:.16E}".replace("E+", "+0").replace("E-", "-0"),  # as Fortran writes 1.0-100
    lambda value: f"{value:,}",
]
COMPLEX_SPELLINGS = [
    repr,
    "{:.17g}".format,
    lambda z: f"{z.real!r} {'-' if z.imag < 0 else '+'} {abs(z.imag):.17f}i",
    lambda z: f"({z.real:.17E},{z.imag:.17E})",
]
PACKERS = [bytes] * 9 + [gzip.compress, bz2.compress, lzma.compress]


class Written(NamedTuple):
    data: bytes
    text: str
    flags: dict  # the true value of each


def numbers(rng, shape):
    kind = rng.choice(["whole", "whole", "natural", "quarters", "floats", "large", "complex"])
    generator = np.random.default_rng(rng.getrandbits(32))
    whole = generator.integers(0 if kind == "natural" else -5, 10, shape).astype(float)
    noise = generator.standard_normal(shape).round(9)
    others = {"quarters": whole / 4, "floats": noise, "large": 987.25 * whole, "complex": whole + 1j * noise}
    return others.get(kind, whole)


def write(rng, values, labelled):
    """Write a matrix in a random form. `labelled` names the labels of its rows, if it gets any."""
    rows, columns = values.shape
    delimiter = rng.choice(",,,;;\t\t  |")
    decimal = "comma" if delimiter != "," and values.dtype == float and rng.random() < 0.3 else "point"
    spell = rng.choice(SPELLINGS if values.dtype == float else COMPLEX_SPELLINGS)
    marks = str.maketrans(".,", ",.") if decimal == "comma" else {}
    table = [[spell(value).translate(marks) for value in row] for row in values.tolist()]
    if decimal == "point" and columns == 1 and any(re.search(r"\d,\d{3}\.", row[0]) for row in table):
        decimal = "thousands"
    is_quoted, padding = rng.random() < 0.05, 26 * (rng.random() < 0.1)
    table = [
        [
            f'"{cell}"'
            if is_quoted or (delimiter == "," and re.search(r"\d,\d{3}\b", cell))
            else cell.rjust(padding)
            for cell in row
        ]
        for row in table
    ]
    header = HEADERS[rng.choice(list(HEADERS))](columns) if rng.random() < 0.4 else None
    index = (
        rng.choice([labelled, "from 0"] if labelled != "filtered" else [labelled])
        if rng.random() < 0.3
        else None
    )
    if index:
        table = [[label, *row] for label, row in zip(INDEXES[index](rows), table, strict=True)]
        if index == "filtered" or (header is None and rng.random() < 0.7):
            header = HEADERS[rng.choice(["words", "pandas"])](columns)
        if header:
            corners = [[""], [""], ["id"]] + [[]] * (index == "quoted" and not header[0].isdecimal())
            header = rng.choice(corners) + header
    if header and len(header) == len(table[0]) and not header[-1].isdecimal() and rng.random() < 0.1:
        header, table = [*header, "state"], [[*row, "checked"] for row in table]
    above = [delimiter.join(header)] if header else []
    if rng.random() < 0.35:
        above[:0] = [rng.choice(TITLES).format(delimiter), *[""] * rng.randrange(2)]
    if delimiter in ",;" and rng.random() < 0.05:
        above.insert(0, f"sep={delimiter}")
    if rng.random() < 0.15:
        above.insert(bool(above), rng.choice(["# made on 3 May", "% 4,1", "! 2 2", "// in kN"]))
    last = max((i for i, line in enumerate(above, 1) if re.match(r"(?![#%!/]|sep=).", line)), default=0)
    end = delimiter if rng.random() < 0.1 else ""
    below = [delimiter * columns] * (rng.random() < 0.1)
    text = "".join(f"{line}\n" for line in above + [delimiter.join(row) + end for row in table] + below)
    encodings = ["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32"] + ["cp1252"] * ("−" not in text)
    encodings += ["utf-16-le"] * (len(text) > 20)  # without a mark, a few bytes could be anything
    data = text.replace("\n", rng.choice(["\n", "\n", "\r\n", "\r"])).encode(rng.choice(encodings))
    return Written(
        rng.choice(PACKERS)(data), text, {"header": last, "index": int(bool(index)), "decimal": decimal}
    )


def follow_the_refusals(folder, files):
    """Pass the true ones of the flags that each refusal names. Return A, b and those flags."""
    passed = []
    while True:
        flags = {flag: ",".join(value for name, value in passed if name == flag) for flag, _ in passed}
        try:
            return *read_system(folder, files["a"].data, files["b"].data, **flags)[:2], passed
        except InputError as error:
            named = re.findall(r"--(header|index|decimal) ([ab])=(\w+)", str(error))
            true = {
                (flag, f"{file}={files[file].flags[flag]}")
                for flag, file, value in named
                if len(named) == 1 or value == str(files[file].flags[flag])  # a single value is an example
            }
            assert re.search(r"line \d", str(error)) and true - set(passed), error
            passed += true


def outcome(folder, seed):
    rng = random.Random(seed)
    rows = rng.randint(2, 6)
    # A of two rows has two columns or more, since a file that is a square matrix of order 2 stands as it is.
    a = numbers(rng, (rows, rng.choice([rows, rows, rng.randint(1 + (rows == 2), 6)])))
    b = numbers(rng, (rows, rng.choice([1, 1, 2, 3])))
    labelled = rng.choice(list(INDEXES))
    is_row = b.shape[1] == 1 and rng.random() < 0.1
    files = {"a": write(rng, a, labelled), "b": write(rng, b.T if is_row else b, labelled)}
    shown = f"seed {seed}\n{files['a'].text}\n{files['b'].text}"
    try:
        read_a, read_b, flags = follow_the_refusals(folder, files)
    except AssertionError as error:
        raise AssertionError(f"{shown}\n{error}") from None
    assert read_a.tolist() == a.tolist() and read_b.reshape(rows, -1).tolist() == b.tolist(), shown
    return "flagged" if flags else "read"


def test_every_form_is_read_rightly_and_three_quarters_without_a_flag(tmp_path):
    outcomes = [outcome(tmp_path, seed) for seed in range(600)]
    assert outcomes.count("read") >= 0.75 * len(outcomes)
    assert "flagged" in outcomes
