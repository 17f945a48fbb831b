"""Tables as pandas, R and MATLAB write them: an index or a header is never taken for data."""

import csv
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from texts import as_lines, read_system, source

from tcsolve.io.errors import InputError
from tcsolve.io.source import Source
from tcsolve.io.system import choose, readings

pd = pytest.importorskip("pandas")

SQUARE = [[2, 1], [1, 3]], [4, 7]
TALL = [[1, 0], [1, 1], [1, 2], [1, 3]], [1, 3, 5, 7]
PLAIN_A, PLAIN_B = "2 1/1 3", "4/7"

# A, b and what they hold; a slash ends a line.
READ = {
    "filtered": (",one,t/7,1.0,0.0/2,1.0,1.0/5,1.0,2.0/0,1.0,3.0", ",y/7,1.0/2,3.0/5,5.0/0,7.0", TALL),
    "names that start with a digit": (",rate,10y/rate,2.0,1.0/10y,1.0,3.0", PLAIN_B, SQUARE),
    "names that are numbers": (",1,2/1,2.0,1.0/2,1.0,3.0", PLAIN_B, SQUARE),
    "write.csv of a vector": (PLAIN_A, '"","x"/"1",4/"2",7', SQUARE),
    "write.csv": ('"","V1","V2"/"9",2,1/"4",1,3', '"","x"/"9",4/"4",7', SQUARE),
    "write.csv, numbers as names": ('"10","20"/2,1/1,3', '"30"/4/7', SQUARE),
    "write.csv2": ('"";"V1";"V2"/"9";2,0;1/"4";1;3', '"";"x"/"9";4/"4";7', SQUARE),
    "write.table": ('"p" "q"/"7" 1 0/"2" 1 1/"5" 1 2/"1" 1 3', '"x"/"7" 1/"2" 3/"5" 5/"1" 7', TALL),
    "write.table with commas": ('"10","20"/"9",2,1/"4",1,3', '"x"/"9",4/"4",7', SQUARE),
    "printed data frame": ("   p q/12 2 1/4  1 3", "   y/12 4/4  7", SQUARE),
    "printed matrix": (
        "     [,1] [,2]/[1,]    2    1/[2,]    1    3",
        "     [,1]/[1,]    4/[2,]    7",
        SQUARE,
    ),
    "writematrix": ("1,0,2/1,1,3", "4/7", ([[1, 0, 2], [1, 1, 3]], [4, 7])),
    "index read back as a column": ("Unnamed: 0,p,q/5,2,1/3,1,3", "Unnamed: 0,y/5,4/3,7", SQUARE),
    "writetable": ("Var1,Var2/2,1/1,3", "b/4/7", SQUARE),
    "writetable with row names": (
        "Row,p,q/first row,2,1/next row,1,3",
        "Row,y/first row,4/next row,7",
        SQUARE,
    ),
    "labels that end in digits": ("site 1,2,1/site 2,1,3", "at,y/site 1,4/site 2,7", SQUARE),
    "the same, with tabs": ("site 1\t2\t1/site 2\t1\t3", "site 1\t4/site 2\t7", SQUARE),
    "save -ascii": ("   2.0000000e+00   1.0000000e+00/   1.0000000e+00   3.0000000e+00", PLAIN_B, SQUARE),
    "save -ascii -tabs": (
        "   2.0e+00\t   1.0e+00\t/   1.0e+00\t   3.0e+00\t",
        "   4.0e+00\t/   7.0e+00\t",
        SQUARE,
    ),
    "dlmwrite with offsets": (",,/,2,1/,1,3", ",/,4/,7", SQUARE),
    "a title as long as a header": ("Stiffness/2,1/1,3", "Loads/4/7", SQUARE),
    "an exchange of rows": ("0,1/1,0", "0/5", ([[0, 1], [1, 0]], [0, 5])),
    "write.table without a header": ('"1" 2 1/"2" 1 3', '"1" 4/"2" 7', SQUARE),
    "printed levels, the last with one column": (
        "   a     b/   x  y  x/0  1  2  3/1  4  5  6",
        PLAIN_B,
        ([[1, 2, 3], [4, 5, 6]], [4, 7]),
    ),
    "a square whose first row is whole": ("1,2/0.5,3.5", "1/2.5", ([[1, 2], [0.5, 3.5]], [1, 2.5])),
    "an intercept in both": (
        "1,0.5/1,1.5/1,2.5",
        "1 2/1 3/1 5",
        ([[1, 0.5], [1, 1.5], [1, 2.5]], [[1, 2], [1, 3], [1, 5]]),
    ),
    "b is A": (PLAIN_A, PLAIN_A, (SQUARE[0], SQUARE[0])),
    "b is the identity": ("1 2/0 1", "1 0/0 1", ([[1, 2], [0, 1]], np.eye(2))),
}

K, F = "4,1/2,3", "6/8"
K_AND_F = [[4, 1], [2, 3]], [6, 8]
LINE = [[0, 1], [1, 1], [2, 1], [3, 1]]

READ |= {
    "fractions under a short title": (
        K,
        "Loads,kN/1.5,5.5,1.5/2.5,3.5,2.5",
        (K_AND_F[0], [[1.5, 5.5, 1.5], [2.5, 3.5, 2.5]]),
    ),
    "a first column in common": ("2,1/0,3", "2,0/0,2", ([[2, 1], [0, 3]], 2 * np.eye(2))),
    "the identity under a title": ("4 1/2 3", "Loads/1 0/0 1", (K_AND_F[0], np.eye(2))),
    "a title with a number": (K, "Case 1/1.5/13.631", (K_AND_F[0], [1.5, 13.631])),
    "titles with numbers": ("Case 1/4 1/2 3", "Case 1/6/8", K_AND_F),
    "an index without a header": ("0,4.0,1.0/1,2.0,3.0", "0,6.0/1,8.0", K_AND_F),
    "a header without an index": ("0,1/4.0,1.0/2.0,3.0", "0/6.0/8.0", K_AND_F),
    "a header that only the shape of b proves": ("0,1/4,1/2,3", F, K_AND_F),
    "a first row that counts, as only the shape of b shows": (
        "0,1,2/0.125,0.375,0.625",
        F,
        ([[0, 1, 2], [0.125, 0.375, 0.625]], [6, 8]),
    ),
    "a printed Series": (",p,q/0,4,1/1,2,3", "0    6.0/1    8.0/Name: f, dtype: float64", K_AND_F),
    "three names after a corner": (",p,q,r/7,4,1,0/2,2,3,1", F, ([[4, 1, 0], [2, 3, 1]], [6, 8])),
    "an index without a header, in A alone": ("0,4.0,1.0/1,2.0,3.0", F, K_AND_F),
    "a title with a number above a print": (K, "Case 1/     [,1]/[1,]    6/[2,]    8", K_AND_F),
    "labels that agree": ("node,p,q/left,4,1/right,2,3", "node;f/left;6/right;8", K_AND_F),
    "row numbers beside labels": ("node,p,q/left,4,1/right,2,3", ",f/0,6/1,8", K_AND_F),
    "rows numbered from 0 and from 1": (",p,q/0,4,1/1,2,3", '"","x"/"1",6/"2",8', K_AND_F),
    "the textbook's matrix": ("1 2/3 4/5 6", "1/2/3", ([[1, 2], [3, 4], [5, 6]], [1, 2, 3])),
}

# A, b, and for each set of flags that the refusal offers, what the files then hold.
AMBIGUOUS = [
    (",Stiffness/4,1/2,3", F, {"--index a=0": K_AND_F, "--index a=1": ([[1], [3]], [6, 8])}),
    (",Stiffness/0,1/1,0", F, {"--index a=0": ([[0, 1], [1, 0]], [6, 8])}),
    ("      K/4.5 1.5/2.5 3.5", F, {"--index a=0": ([[4.5, 1.5], [2.5, 3.5]], [6, 8])}),
    (
        ",p,q/0,4,1/1,2,3",
        "0 1/1 0",
        {
            "--header b=0 --index b=0": (K_AND_F[0], [[0, 1], [1, 0]]),
            "--header b=0 --index b=1": (K_AND_F[0], [1, 0]),
        },
    ),
    (
        ",p,q/0,4,1/1,2,3",
        "0,1/1,0",
        {"--header b=0 --index b=0 --decimal b=point": (K_AND_F[0], [[0, 1], [1, 0]])},
    ),
    ("Matrix A/1 5 1/2 3 2", F, {"--index a=0": ([[1, 5, 1], [2, 3, 2]], [6, 8])}),
    *(
        (
            "0,1/0.6,0.8/0.8,0.6",
            f"{first}/1.5/2.5",
            {
                "--header a=0": ([[0, 1], [0.6, 0.8], [0.8, 0.6]], [first, 1.5, 2.5]),
                "--header a=1 --header b=1": ([[0.6, 0.8], [0.8, 0.6]], [1.5, 2.5]),
            },
        )
        for first in (0, 2)
    ),
    (",1,7/1,2,3/4,5,6", "f//2/3", {"--index a=1": ([[2, 3], [5, 6]], [2, 3])}),
    ("node,p,q/left,4,1/right,2,3", "node,f/right,8/left,6", {"--index by-label": K_AND_F}),
    ("node,p,q/left,4,1/right,2,3", "right,left/8,6", {"--index by-label": K_AND_F}),
    ("node,p,q/left,4,1/right,2,3", "node,f/top,6/foot,8", {"--index by-position": K_AND_F}),
    (",0,1/0,4,1/1,2,3", ",0/1,8/0,6", {"--index by-label": K_AND_F}),
    (",0,1/7,4,1/2,2,3", ",0/0,6/1,8", {"--index by-position": K_AND_F}),
    ("0,4,1/1,2,3", F, {"--index a=1": K_AND_F, "--index a=0": ([[0, 4, 1], [1, 2, 3]], [6, 8])}),
    (
        "1,5/2,5/3,5",
        "3/5/7",
        {
            "--decimal a=comma": ([[1.5], [2.5], [3.5]], [3, 5, 7]),
            "--decimal a=point --index a=0": ([[1, 5], [2, 5], [3, 5]], [3, 5, 7]),
        },
    ),
    (
        "0,1/1,1/2,1/3,1",
        "0/0.9/2.1/3",
        {"--header a=0 --index a=0 --decimal a=point": (LINE, [0, 0.9, 2.1, 3])},
    ),
    (K, "6,5/8,5", {"--decimal b=comma": (K_AND_F[0], [6.5, 8.5])}),
    (K, "1,234.5/5,500.0", {"--decimal b=thousands": (K_AND_F[0], [1234.5, 5500])}),
    (
        K,
        "4,234/2,678",
        {
            "--decimal b=thousands": (K_AND_F[0], [4234, 2678]),
            "--decimal b=comma": (K_AND_F[0], [4.234, 2.678]),
            "--decimal b=point": (K_AND_F[0], [[4, 234], [2, 678]]),
        },
    ),
    (K, "4.936,25/-987,5", {"--decimal b=comma": (K_AND_F[0], [4936.25, -987.5])}),
    (K, "1,034/5,678", {"--decimal b=point": (K_AND_F[0], [1034, 5678])}),
    (
        K,
        "1,000/950",
        {"--decimal b=point": (K_AND_F[0], [1000, 950]), "--decimal b=comma": (K_AND_F[0], [1, 950])},
    ),
    ("4,0;1/2;3", "Last,kN/6,0/8,0", {"--decimal b=comma": K_AND_F}),
    ("4 1/2 3/0 1", "10 6/20 8/30 2", {"--index b=1": ([[4, 1], [2, 3], [0, 1]], [6, 8, 2])}),
    (K, "0,0.841/1,0.909", {"--index b=0": (K_AND_F[0], [[0, 0.841], [1, 0.909]])}),
    ("0,1/0.5,1.0/0.8,0.6", "0/1.5/2.5", {"--header a=0": ([[0, 1], [0.5, 1], [0.8, 0.6]], [0, 1.5, 2.5])}),
    ("Sector,1,2/Agri,4,1/Ind,2,3", "Sector,1/Agri,6/Ind,8", {"--header a=1 --header b=1": K_AND_F}),
    (
        "dof,p/11,4/15,2",
        "dof,f/15,8/11,6",
        {"--index a=0 --index b=0": ([[11, 4], [15, 2]], [[15, 8], [11, 6]])},
    ),
    ("node,p,q/left,4,1/right,2,3", "Right,Left/8,6", {"--index by-label": K_AND_F}),
    (K, "0/6/8", {"--header b=1": K_AND_F}),
    ("0 1/4 1/2 3", "2/6/8", {"--header a=1 --header b=1": K_AND_F}),
    ("0.5,1.5/4,1/2,3", F, {"--header a=1": K_AND_F}),
    ("day,1,5/2024-02-28,4,1/2024-02-29,2,3", "day,9/2024-02-28,6/2024-02-29,8", {"--header a=1": K_AND_F}),
    ("t,p,q/0.5,4,1/1.5,2,3", "t,y/0.5,6/1.5,8", {"--index a=1 --index b=1": K_AND_F}),
    ("7 4 1/2 2 3", "7 6/2 8", {"--index a=1 --index b=1": K_AND_F}),
    ("id,p,q/7,4,1/2,2,3", F, {"--index a=1": K_AND_F}),
    ("p q/7 4 1/2 2 3", F, {"--index a=1": K_AND_F}),
    ("V1 V2/7 4 1/2 2 3", "x/7 6/2 8", {"--index b=1": K_AND_F}),
    (",,p,q/0,0,4,1/0,1,2,3", F, {"--index a=2": K_AND_F}),
    (
        "Stiffness,kN/4,1,2/1,3,1/2,-1,5",
        "9/8/7",
        {"--index a=0": ([[4, 1, 2], [1, 3, 1], [2, -1, 5]], [9, 8, 7])},
    ),
    (K, "site 1,6/site 5,8", {"--decimal b=point": K_AND_F}),
    (",p,q/#1,4,1/a,2,3", F, {"--index a=1": K_AND_F}),
    (",p,q/a,4,1/run #2,2,3/b,0,1", "6/8/2", {"--index a=1": ([[4, 1], [2, 3], [0, 1]], [6, 8, 2])}),
    (",p,q/,4,1/a,2,3", ",y/,6/a,8", {"--header a=1 --header b=1": K_AND_F}),
    ("2 2 4/4 1/2 3", F, {"--header a=1": K_AND_F}),
]

DAMAGED = [
    ("p,q/2,True/1,False", PLAIN_B, "A.csv: line 2, column 2: 'True' is not a number"),
    (",p,q,r/0,2,1,/1,1,3,", PLAIN_B, "A.csv: line 3, column 4: the cell under 'r' is empty"),
    ("p,q,r/,1,2/0,3,4/1,5,6", "1/2/3", "A.csv.* line 2"),
    (",1,7/1,2,3/4,5,6", "1/2/3", "b needs 2 rows.*A.csv: skipped line 1"),
    (
        "     [,1] [,2]/[1,]    4    1/[2,]    1    3/[3,]    1   -1/     [,3]/[1,]    2/[2,]    1/[3,]    5",
        "12/10/14",
        "A.csv: line 5: the row has 1 value",
    ),
]

INDEXES = {
    "default": lambda n: pd.RangeIndex(n),
    "floats": lambda n: pd.Index(np.arange(n) / 4),
    "words": lambda n: pd.Index([f"site {i}" for i in range(n)]),
    "tenors": lambda n: pd.Index([f"{i}y" for i in range(n)]),
    "days": lambda n: pd.date_range("2024-02-27", periods=n),
    "hours": lambda n: pd.date_range("2024-02-27", periods=n, freq="h"),
    "levels": lambda n: pd.MultiIndex.from_arrays([np.arange(n) // 2, np.arange(n) % 2]),
}
COLUMNS = {
    "default": lambda n: pd.RangeIndex(n),
    "words": lambda n: pd.Index([f"c{i}" for i in range(n)]),
    "phrases": lambda n: pd.Index([f"Maß {chr(97 + i)}" for i in range(n)]),
    "years": lambda n: pd.RangeIndex(2020, 2020 + n),
    "floats": lambda n: pd.Index(np.arange(n) / 2),
    "levels": lambda n: pd.MultiIndex.from_product([["load"], range(n)]),
}
WRITERS = {
    "csv": lambda table: table.to_csv(),
    "tabs": lambda table: table.to_csv(sep="\t"),
    "spaces": lambda table: table.to_csv(sep=" "),
    "german": lambda table: table.to_csv(sep=";", decimal=","),
    "quoted": lambda table: table.to_csv(quoting=csv.QUOTE_NONNUMERIC),
    "printed": lambda table: pd.DataFrame(table).to_string(),
}


def frames(shape, whole, index, columns, seed):
    """A and b as the columns of one frame, from which rows were dropped before it was sorted."""
    rng = np.random.default_rng(seed)
    rows, width = shape[0] + 2, shape[1] + 1
    values = rng.integers(-400, 400, (rows, width))
    frame = pd.DataFrame(values if whole else values / 4, INDEXES[index](rows), COLUMNS[columns](width))
    frame = frame[rng.permutation(rows) >= 2]
    if seed % 2:
        frame = frame.sort_values(frame.columns[0])
    return frame.iloc[:, :-1], frame.iloc[:, -1]


@pytest.mark.parametrize("name", READ)
def test_table_is_read(tmp_path, name):
    a, b, expected = READ[name]
    a, b, _ = read_system(tmp_path, as_lines(a), as_lines(b))
    assert (a.tolist(), b.tolist()) == tuple(np.asarray(side).tolist() for side in expected)


@pytest.mark.parametrize(("a", "b", "choices"), AMBIGUOUS)
def test_a_refusal_names_the_line_and_flags_that_settle_it(tmp_path, a, b, choices):
    with pytest.raises(InputError, match=r"line \d") as refusal:
        read_system(tmp_path, as_lines(a), as_lines(b))
    for flags, expected in choices.items():
        options = {}
        for name, value in re.findall(r"--(\w+) (\S+)", flags):
            assert f"--{name} {value}" in str(refusal.value)
            options[name] = f"{options[name]},{value}" if name in options else value
        found = read_system(tmp_path, as_lines(a), as_lines(b), **options)[:2]
        assert [side.tolist() for side in found] == list(expected)


def test_the_shape_of_a_large_table_counts_as_evidence(tmp_path):
    n = 120
    a = pd.DataFrame(np.random.default_rng(0).integers(10, 99, (n, n)), 7 * np.arange(n)).add_prefix("c")
    with pytest.raises(InputError, match="--index a=1"):
        read_system(tmp_path, a.to_csv(index_label="site"), "7.5\n" * n)
    a["c0"] = np.arange(1, n + 1)
    assert_array_equal(read_system(tmp_path, a.to_csv(index=False, header=False), "7.5\n" * n)[0], a)


def test_a_blank_for_a_zero_is_not_read_as_a_corner(tmp_path):
    with pytest.raises(InputError, match="line 1, column 1: the cell is empty"):
        read_system(tmp_path, as_lines(",1,7/1,2,3/4,5,6"), as_lines("f//2/3"), index="a=0")


def test_a_transposed_system_pairs_b_with_the_names_of_the_columns(tmp_path):
    a = as_lines("node,p,q/left,4,1/right,2,3")
    assert read_system(tmp_path, a, as_lines("p,6/q,8"), transposed=True)[1].tolist() == [6, 8]
    with pytest.raises(InputError, match="--index by-label"):
        read_system(tmp_path, a, as_lines("q,8/p,6"), transposed=True)
    assert read_system(tmp_path, a, as_lines("q,8/p,6"), transposed=True, index="by-label")[1].tolist() == [
        6,
        8,
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"header": 1}, "names line 1, which is blank, a comment"),
        ({"header": "a=9"}, "beyond the end"),
        ({"index": "a=2"}, "leaves no column"),
        ({"index": "by-label"}, "needs labels in both files"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        read_system(tmp_path, as_lines(f"# K/{K}"), as_lines(F), **flags)


def test_pairing_by_label_is_refused_where_a_file_has_no_labels(tmp_path):
    np.save(tmp_path / "A.npy", K_AND_F[0])
    b = source(tmp_path, as_lines("node,f/right,8/left,6"), "b")
    with pytest.raises(InputError, match="only text has them"):
        choose(readings(Source(tmp_path / "A.npy", "A"), {}), b, {"index": "by-label"})


def test_the_flags_work_in_the_command_and_in_jobs_that_share_a_matrix(shell):
    (shell / "A.csv").write_text(as_lines("0 0 1/0 4 1/1 2 3"))
    (shell / "b.csv").write_text(as_lines("7 0/0 6/1 8"))
    command = "solve", "A.csv", "b.csv", "-o", "x.npy"
    shell.run(*command, "--header", "1", "--index", "a=1", "--index", "B=1")
    shell.assert_solves(*map(np.array, K_AND_F), np.load(shell / "x.npy"))
    assert "index must be a number of columns" in shell.error(*command, "--index", "yes", status=2)

    # The same text is a header above a square matrix beside one b, and a tall matrix beside the other.
    (shell / "A.csv").write_text(as_lines("0;1/4;1/2;3"))
    sides = {"two": [6, 8], "three": [2, 6, 8], "again": [6, 8]}
    for name, b in sides.items():
        np.save(shell / f"{name}.npy", b)
    jobs = [{"a": "A.csv", "b": f"{name}.npy", "output": f"x{name}.npy"} for name in sides]
    results = shell.batch([*jobs, jobs[0] | {"output": "y.npy", "header": "a=0", "index": 0}], status=1)
    assert [result["shape"] for result in results] == [[2, 2], [3, 2], [2, 2], None]
    for job in jobs:
        assert_allclose(np.load(shell / job["output"]), [1, 2], rtol=1e-14)


@pytest.mark.parametrize(("a", "b", "message"), DAMAGED)
def test_a_damaged_table_is_refused(tmp_path, a, b, message):
    with pytest.raises(InputError, match=message):
        read_system(tmp_path, as_lines(a), as_lines(b))


def test_what_is_skipped_is_noted(tmp_path):
    a, b = frames((3, 2), False, "levels", "levels", 0)
    assert read_system(tmp_path, a.to_csv(), b.to_csv(index=False, header=False))[2] == [
        "A.csv: skipped lines 1 to 2 as a title or header",
        "A.csv: skipped columns 1 to 2 as row labels",
    ]


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("writer", WRITERS)
def test_default_output_of_pandas_is_read(tmp_path, writer, index):
    for seed, columns in enumerate(COLUMNS):
        for shape, whole in ((3, 3), seed < 3), ((4, 2), seed >= 3):
            a, b = frames(shape, whole, index, columns, seed)
            texts = WRITERS[writer](a), WRITERS[writer](b)
            matrix, side, _ = read_system(tmp_path, *texts)
            assert_array_equal(matrix, a.to_numpy(float), texts[0], strict=True)
            assert_array_equal(side, b.to_numpy(float), texts[1], strict=True)


@pytest.mark.parametrize("index", ["default", "words", "days"])
def test_a_printed_series_has_the_labels_of_its_frame(tmp_path, index):
    a = pd.DataFrame(TALL[0], INDEXES[index](4), dtype=float)[::-1]
    b = pd.Series(TALL[1], INDEXES[index](4), dtype=float)[::-1]
    assert_array_equal(read_system(tmp_path, a.to_string(), b.to_string())[1], b.to_numpy(), strict=True)


def test_pandas_gives_the_right_numbers_or_a_refusal_by_line(tmp_path):
    hypothesis = pytest.importorskip("hypothesis")
    from hypothesis import strategies as st

    def one_of(*choices):
        return st.sampled_from(choices)

    csv_options = st.fixed_dictionaries(
        {},
        optional={
            "sep": one_of(";", "\t", " ", "|"),
            "decimal": one_of(","),
            "quoting": one_of(csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC),
            "float_format": one_of("%.2f", "%.6e", "%g"),
            "index_label": one_of(False, "key"),
        },
    )

    @hypothesis.settings(max_examples=200, deadline=None, derandomize=True, database=None)
    @hypothesis.given(
        shape=st.tuples(st.integers(2, 6), st.integers(2, 5)),
        whole=st.booleans(),
        index=one_of(*INDEXES),
        columns=one_of(*COLUMNS),
        seed=st.integers(0, 999),
        named=st.booleans(),
        parts=st.fixed_dictionaries({"index": st.booleans(), "header": st.booleans()}),
        options=st.none() | csv_options,
        encoding=one_of("utf-8", "utf-8-sig", "utf-16", "cp1252"),
    )
    def check(shape, whole, index, columns, seed, named, parts, options, encoding):
        # With nothing to mark them, floats as names are a row like any other, as the manual says.
        hypothesis.assume(columns != "floats" or (parts["index"] and not named and not options))
        a, b = frames(shape, whole, index, columns, seed)
        if named:
            a.index.names = b.index.names = ["i", "j"][: a.index.nlevels]
        if options is None:
            texts = a.to_string(**parts), b.to_frame().to_string(**parts)
        else:
            texts = a.to_csv(**parts, **options), b.to_csv(**parts, **options)
        hypothesis.note("\n".join(texts))
        try:
            matrix, side, _ = read_system(tmp_path, *(text.encode(encoding) for text in texts))
        except InputError as error:
            assert re.search(r"lines? \d", str(error))
        else:
            assert_array_equal(matrix, a.to_numpy(float), strict=True)
            assert_array_equal(side, b.to_numpy(float), strict=True)

    check()
