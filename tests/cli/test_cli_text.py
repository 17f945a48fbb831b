"""Text as people save it gives the same numbers as a clean file, or a message that names the line."""

import bz2
import gzip
import lzma
import re
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from texts import read_matrix, read_system, source

from tcsolve.io.errors import InputError
from tcsolve.io.source import Source
from tcsolve.io.system import readings

A = np.array([[4, 1.5, 0.25], [1.125, 5000.75, -2], [0.5, 1234.5, 6]])
CLEAN = "4,1.5,0.25\n1.125,5000.75,-2\n0.5,1234.5,6\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SPACED = CLEAN.replace(",", " ")
TABBED = CLEAN.replace(",", "\t")


def each_line(pattern, text=CLEAN):
    return "".join(pattern.format(line, i, i + 1) + "\n" for i, line in enumerate(text.splitlines()))


def formatted(form, delimiter):
    return "".join(delimiter.join(form % value for value in row) + "\n" for row in A)


VARIANTS = {
    "clean": CLEAN,
    "no final newline": CLEAN.strip(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "decimal commas and spaces": GERMAN.replace(";", "  "),
    "decimal commas in quotes": each_line('"{}"', GERMAN.replace(";", '","')),
    "tabs": TABBED,
    "aligning tabs": TABBED.replace("4\t", "4\t\t"),
    "spaces": formatted("%12.4f", ""),
    "comma and space": CLEAN.replace(",", ", "),
    "commas and padding": formatted("%12.3f", ","),
    "comma ends each line": each_line("{},"),
    "semicolon ends each line": each_line("{};", GERMAN),
    "tab ends each line": each_line("{}\t", TABBED),
    "matlab rows": each_line("{};", SPACED),
    "empty first column": each_line(",{}"),
    "rows of delimiters": f",,\n{CLEAN},,\n,,\n",
    "quotes": each_line('"{}"', CLEAN.replace(",", '","')),
    "header": "c1,c2,c3\n" + CLEAN,
    "header with units": "Kraft (N);Weg, gesamt;t\n" + GERMAN,
    "title": "Stiffness matrix, run 7; 3 x 3\n\n" + SPACED,
    "title and header": "Run 7,,\n2024-10-22\n,,\nx,y,z\n" + CLEAN,
    "comments": "# one\n% two\n" + each_line("{}  # row {}"),
    "sep line": "sep=;\n" + GERMAN,
    "bars": "| x | y | z |\n|---|---|---|\n" + each_line("| {} |", CLEAN.replace(",", " | ")),
    "pandas": ",0,1,2\n" + each_line("{1},{0}"),
    "pandas without index": "0,1,2\n" + formatted("%s", ","),
    "pandas with tabs": "\tx\ty\tz\n" + each_line("{1}\t{0}", TABBED),
    "printed data frame": "   x  y  z\n" + each_line("{1}  {0}", SPACED),
    "double tabs": TABBED.replace("\t", "\t\t"),
    "thousands spaces and tabs": TABBED.replace("5000", "5 000"),
    "write.csv": '"","V1","V2","V3"\n' + each_line('"{2}",{0}'),
    "write.table": '"V1" "V2" "V3"\n' + each_line('"{2}" {0}', SPACED),
    "row names": "node,x,y,z\n" + each_line("n{1},{0}"),
    "remarks": "x,y,z,state\n" + each_line("{},checked"),
    "fortran": formatted("%16.8E", "").replace("E", "D"),
    "fortran full fields": formatted("%15.9E", " ").replace(" -", "-").replace("E", "d").upper(),
    "fortran wide exponent": SPACED.replace("0.25", "0.025+001"),
    "plus signs": formatted("%+g", ","),
    "typographic minus": CLEAN.replace("-", "−"),
    "windows-1252 dashes": CLEAN.replace("-", "–").encode("cp1252"),
    "thousands commas": CLEAN.replace("5000.75", '"5,000.75"'),
    "thousands points": GERMAN.replace("5000", "5.000"),
    "thousands spaces": GERMAN.replace("5000", "5\xa0000"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": TABBED.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + GERMAN).encode("utf-16-be"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "windows-1252": ("Maße;µ;°C\n" + GERMAN).encode("cp1252"),
    "utf-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
}

REFUSED = {
    "4,,1\n1,2,3\n4,5,6\n": "line 1, column 2: the cell is empty",
    "1,1,7\n,2,3\n4,5,6\n": "line 2, column 1: the cell is empty",
    "1,2,3\n\n4,5,\n7,8,9\n": "line 3, column 3: the cell is empty",
    "\t1\t2\n3\t\t4\n5\t6\t\n": "line 2, column 2: the cell is empty",
    "x,y,z\n1,2,\n4,5,\n": "line 3, column 3: the cell under 'z' is empty",
    "1,2,3\n4,5\n7,8,9\n": "line 2: the row has 2 values, but other rows have 3",
    "1 2\n4 5 6\n4 8 7\n": "line 1: the row has 2 values",
    "1;2;3\n4;5;6\n7;8;9;0\n": "line 3: the row has 4 values",
    "1;2\n3\n": "line 2: the row has 1 value,",
    "about 4,1,2\n3,2,3\n3,5,6\n": "line 1, column 1: 'about 4' is not a number",
    "x 1 2\n3 2 3\n3 5 6\n": "line 1, column 1: 'x' is not a number",
    "#DIV/0!,1,2\n1,2,3\n4,5,6\n": "line 1, column 1: '#DIV/0!'",
    "1 2\n3 #N/A\n": "line 2, column 2: '#N/A'",
    "n/a\n1\n2\n": "line 1, column 1: 'n/a'",
    "1,2\n3,NaN\n": "line 2, column 2: 'NaN' is not a finite number",
    "1,2\n3,1e999\n": "line 2, column 2: '1e999' is not a finite number",
    "1,2\n3,10²\n": "line 2, column 2: '10²' is not a number",
    "1,2\n3,1_0\n": "line 2, column 2: '1_0' is not a number",
    "$4,$1\n2,3\n": r"line 1, column 1: '\$4' is not a number",
    "1,2\n3,(4)\n": "line 2, column 2: .* minus sign",
    "1,2\n3,4\nTotal,6\n": "line 3, column 1: 'Total'",
    "1,5;2\n3;4.5\n": "line 2: '4.5' and '1,5' on line 1 have different decimal marks",
    "1,5;2\n3;4.500\n": "line 2: '4.500' may be a fraction or thousands",
    '1,"2,500"\n3,4\n': "line 1: '2,500' may be a fraction or thousands",
    "1\t\t3\n4\t\t6\n7\t\t9\n": "line 1, column 2: the cell is empty",
    "1.5,2.5\n3.5 4.5\n5.5 6.5\n": "line 1: the row has 1 value",
    "A =\n  1.0e+03 *\n  1 2\n  3 4\n": "line 2, column 2: .* scale factor",
    "no numbers here\n": "line 1, column 1",
    "1,2\n3,4\0\0\0": r"line \d holds binary data",
    "": "the file is empty",
    "\n# nothing\n": "the file is empty",
}


def read_b(folder, b, a=CLEAN, **flags):
    return read_system(folder, a, b, **flags)[1]


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_has_the_same_numbers(tmp_path, name):
    assert_array_equal(read_matrix(tmp_path, VARIANTS[name], 3), A, strict=True)


def test_the_command_gives_the_same_bits_for_every_variant(shell):
    (shell / "b.txt").write_text("load\n1 2 3\n")
    jobs = []
    for name, content in VARIANTS.items():
        source(shell.folder, content).path.rename(shell / f"{name}.CSV")
        jobs.append({"a": f"{name}.CSV", "b": "b.txt", "output": f"{name}.npy"})
    results = shell.batch(jobs)
    assert len({(shell / job["output"]).read_bytes() for job in jobs}) == 1
    shell.assert_solves(A, np.array([1.0, 2, 3]), np.load(shell / "clean.npy"))
    assert results[0]["notes"] == ["b.txt: skipped line 1 as a title or header"]


@pytest.mark.parametrize("content", REFUSED)
def test_doubtful_text_is_refused_by_line(tmp_path, content):
    with pytest.raises(InputError, match=f"A.csv: {REFUSED[content]}"):
        read_matrix(tmp_path, content, len(re.findall(r"(?m)^.*(\d|n/a).*$", content)))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("4,1\n2,3\n", [[4, 1], [2, 3]]),
        ("0,1\n1.5,2.5\n", [[0, 1], [1.5, 2.5]]),
        ("t y\n1 5\n2 7\n4 9\n", [[1, 5], [2, 7], [4, 9]]),
        ("1,250;2,000\n3,000;4,500\n", [[1.25, 2], [3, 4.5]]),
        ("7", [[7]]),
        ("4.5\r\n1.1", [[4.5], [1.1]]),
        ("+1\n-1\n+4\n+3\n-2\n+1\n", [[1], [-1], [4], [3], [-2], [1]]),
        ("(1+2j) (3-4e-1j)\n-2j 5\n", [[1 + 2j, 3 - 0.4j], [-2j, 5]]),
        ("1+2i,3-0.4i\n0-2i,5+0i\n", [[1 + 2j, 3 - 0.4j], [-2j, 5]]),
        ("1.0 + 2.0i  3.0 - 0.4i\n0.0 - 2.0i  5.0 + 0.0i\n", [[1 + 2j, 3 - 0.4j], [-2j, 5]]),
        ("(1.0,2.0) (3.0,-4.D-1)\n(0.0, -2.0) (5.,0.)\n", [[1 + 2j, 3 - 0.4j], [-2j, 5]]),
    ],
)
def test_small_cases(tmp_path, content, expected):
    assert_array_equal(read_matrix(tmp_path, content, len(expected)), expected)


@pytest.mark.parametrize(
    ("b", "a", "flags"),
    [
        ("1.5\n2.25\n3.5\n", CLEAN, {}),
        ("1.5,2.25,3.5", CLEAN, {}),
        ("b\n1.5,\n2.25,\n3.5,\n", CLEAN, {}),
        ("0\n1.5\n2.25\n3.5\n", CLEAN, {}),
        (",0\n0,1.5\n1,2.25\n2,3.5\n", CLEAN, {}),
        ("1,5;2,25;3,5", CLEAN, {}),
        ("1,5;\n2,25;\n3,5;\n", CLEAN, {}),
        ("Last\n1,5\n2,25\n3,5\n", GERMAN, {"decimal": "comma"}),
        ("1,5\n2,25\n3,5\n", CLEAN, {"decimal": "b=comma"}),
    ],
)
def test_vectors(tmp_path, b, a, flags):
    assert_array_equal(read_b(tmp_path, b, a, **flags), np.array([1.5, 2.25, 3.5]), strict=True)


def test_one_comma_a_line_needs_proof(tmp_path):
    assert_array_equal(read_b(tmp_path, "1,5\n2\n3,5\n", GERMAN), [1.5, 2, 3.5])
    assert_array_equal(read_b(tmp_path, "1,5\n2,05\n3,5\n"), [1.5, 2.05, 3.5])
    assert_array_equal(read_b(tmp_path, "f,g\n1,5\n4,25\n3,5\n"), [[1, 5], [4, 25], [3, 5]])
    assert_array_equal(read_b(tmp_path, '"x"\n1,5\n4,25\n3\n'), [1.5, 4.25, 3])
    assert_array_equal(read_b(tmp_path, "1,234.5\n-2,078.25\n5,500.0\n"), [1234.5, -2078.25, 5500])
    assert_array_equal(read_b(tmp_path, "1,5", "1 0\n0 1\n"), [1, 5])
    for a, b in [(CLEAN, "1,5\n4,25\n3,5\n"), (GERMAN, "1,5\n4,25\n3,5\n"), (CLEAN, "1,5\n4\n3,5\n")]:
        with pytest.raises(InputError, match=r"b.csv, line 1: .*--decimal b=point.*--decimal b=comma"):
            read_b(tmp_path, b, a)
    with pytest.raises(InputError, match=r"line 1: '2.500' may be a fraction or thousands"):
        read_b(tmp_path, "2.500\n1.250\n750\n", GERMAN)


def test_content_and_not_the_suffix_tells_the_compression(tmp_path):
    (tmp_path / "a.csv.gz").write_text(CLEAN)
    (reading,) = readings(Source(tmp_path / "a.csv.gz", "A"), {})
    assert_array_equal(reading.load(), A)


@pytest.mark.parametrize(("shape", "form"), [((500, 500), "%d"), ((50_000, 3), "%d"), ((100, 900), "%d.5")])
def test_text_takes_at_most_eight_times_its_size(tmp_path, shape, form):
    read_matrix(tmp_path, CLEAN, 3)  # the libraries are loaded
    values = np.random.default_rng(0).integers(10, 100, shape)
    np.savetxt(tmp_path / "A.csv", values, form, ",")
    tracemalloc.start()
    try:
        a = readings(Source(tmp_path / "A.csv", "A"), {})[0].load()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(a.astype(int), values)
    assert peak <= 8 * (tmp_path / "A.csv").stat().st_size


@pytest.mark.parametrize("content", [CLEAN * 1000, "1," * 1000, "1,2,3\n" * 299 + "1j,2,3\n"])
def test_text_that_unpacks_beyond_the_memory_is_refused(tmp_path, monkeypatch, content):
    for module in "lines", "table":
        monkeypatch.setattr(f"tcsolve.io.text.{module}.host_memory", lambda: 12_000)
    with pytest.raises(InputError, match="for the free memory"):
        read_matrix(tmp_path, gzip.compress(content.encode()), content.count("\n") or 1)


def test_the_command_starts_without_the_libraries_for_text(shell):
    code = "import sys; sys.modules.update(xopen=None, chardet=None, xxhash=None)"
    code += "; from tcsolve.cli import main; main()"
    assert "check" in shell.run("check", "--help", program=(sys.executable, "-c", code))[0]


def test_a_mismatch_tells_what_was_skipped(tmp_path):
    with pytest.raises(InputError, match=r"b needs 3 rows, .* shape \(2, 1\); b.csv: skipped line 1"):
        read_b(tmp_path, "one\n2\n3\n")
    with pytest.raises(InputError, match=r"a blank line .* is not a zero"):
        read_b(tmp_path, "1\n\n3\n")


def test_a_closing_delimiter_that_may_be_an_empty_column_is_noted(tmp_path):
    a, _, notes = read_system(tmp_path, "1,2,\n3,4,\n5,6,\n", "4\n5\n6\n")
    assert a.shape == (3, 2)
    assert notes == ["A.csv: skipped column 3 as empty, so the matrix is not square"]


def test_any_matrix_keeps_its_bits(tmp_path_factory):
    hypothesis = pytest.importorskip("hypothesis")
    from hypothesis import strategies as st
    from hypothesis.extra.numpy import array_shapes, arrays

    finite = st.floats(allow_nan=False, allow_infinity=False)
    dialects = [(",", "."), (";", "."), ("\t", "."), (" ", "."), (";", ","), ("\t", ","), (" ", ",")]

    @hypothesis.settings(max_examples=150, deadline=None, derandomize=True, database=None)
    @hypothesis.given(
        arrays(float, array_shapes(min_dims=2, max_dims=2), elements=finite),
        st.sampled_from(dialects),
        st.sampled_from(["", "Title\n", "# remark\n\n"]),
        st.booleans(),
    )
    def check(a, dialect, title, closed):
        delimiter, mark = dialect
        rows = (delimiter.join(f"{value:.16E}".replace(".", mark) for value in row) for row in a)
        text = title + "".join(f"{row}{delimiter * closed}\r\n" for row in rows)
        assert read_matrix(tmp_path_factory.mktemp("text"), text, len(a)).tobytes() == a.tobytes()

    check()
