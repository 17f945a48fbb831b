"""Every format, in and out, and the files that have to be refused."""

import gzip
import io
import pickle
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

from tcsolve.io.errors import InputError, OutputError
from tcsolve.io.source import Source
from tcsolve.io.system import readings
from tcsolve.io.writing import write

h5py = pytest.importorskip("h5py")

BANNER = "%%MatrixMarket matrix "
OUTPUTS = ["npy", "npz", "mat", "h5", "mtx", "mtx.gz", "csv", "tsv", "txt", "csv.gz"]


def read_file(path):
    return readings(Source(path, "b"), {})[0].load()


def save_matlab_7_3(path, a):
    with h5py.File(path, "w", userblock_size=512) as file:
        if scipy.sparse.issparse(a):
            item = file.create_group("K")
            item.attrs["MATLAB_sparse"] = np.uint64(a.shape[0])
            item.update(data=a.data, ir=a.indices.astype("u8"), jc=a.indptr.astype("u8"))
        else:
            parts = [("real", "f8"), ("imag", "f8")] if a.dtype.kind == "c" else "f8"
            item = file.create_dataset("K", data=np.ascontiguousarray(a.T).view(parts))
        item.attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def save_gzipped_market(path, a):
    with gzip.open(path, "wb") as stream:
        scipy.io.mmwrite(stream, a)


def npy_header(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f8", "fortran_order": False, "shape": shape})
    return stream.getvalue()


def test_the_command_reads_every_format(shell):
    rng = np.random.default_rng(1)
    a, b = rng.standard_normal((6, 6)), rng.standard_normal(6)
    z = a + 1j * rng.standard_normal((6, 6))
    sparse = scipy.sparse.csc_array

    def coordinate(path, a):
        scipy.io.mmwrite(path, sparse(a))

    cases = {
        "a.npy": (a, np.save),
        "fortran.npy": (np.asfortranarray(z), np.save),
        "big-endian.npy": (a.astype(">f8"), np.save),
        "integers.npy": (np.rint(100 * a).astype("i2"), np.save),
        "only.npz": (a, np.savez_compressed),
        "pair.npz": (a, lambda path, a: np.savez(path, b=b, A=a)),
        "named.npz:K": (a, lambda path, a: np.savez(path, A=z, K=a)),
        "sparse.npz": (a, lambda path, a: scipy.sparse.save_npz(path, sparse(a))),
        "dense.mtx": (a, scipy.io.mmwrite),
        "symmetric.mtx": (a + a.T, scipy.io.mmwrite),
        "skew.mtx": (a - a.T, scipy.io.mmwrite),
        "hermitian.mtx": (z + z.conj().T, scipy.io.mmwrite),
        "coordinate.mtx": (z, coordinate),
        "coordinate-symmetric.mtx": (z + z.T, coordinate),
        "coordinate-hermitian.mtx": (z + z.conj().T, coordinate),
        "a.mtx.gz": (a, save_gzipped_market),
        "a.mat": (z, lambda path, a: scipy.io.savemat(path, {"K": a, "title": "x"}, do_compression=True)),
        "old.mat": (a, lambda path, a: scipy.io.savemat(path, {"A": a, "b": b}, format="4")),
        "sparse.mat": (a, lambda path, a: scipy.io.savemat(path, {"K": sparse(a)})),
        "new.mat": (z, save_matlab_7_3),
        "new-sparse.mat": (a, lambda path, a: save_matlab_7_3(path, sparse(a))),
        "a.h5": (z, lambda path, a: save_hdf5(path, A=a, b=b)),
        "nested.hdf5:/run/K": (a, lambda path, a: save_hdf5(path, A=z, **{"run/K": a})),
        "a.txt": (z, np.savetxt),
    }
    for name, (matrix, save) in cases.items():
        save(shell / name.partition(":")[0], matrix)
    sides = ["pair.npz", "old.mat", "a.h5:b"]
    shell.batch([{"a": name, "b": sides[i % 3], "output": f"{i}.npy"} for i, name in enumerate(cases)])
    for i, (matrix, _) in enumerate(cases.values()):
        shell.assert_solves(matrix.astype(complex), b, np.load(shell / f"{i}.npy"))


def test_other_programs_read_the_same_bits_from_every_output(shell):
    job = shell.system()
    shell.batch([job | {"output": f"x.{suffix}"} for suffix in OUTPUTS])
    shell.check(job | {"output": "x.npy"})
    with np.load(shell / "x.npz") as archive, h5py.File(shell / "x.h5") as file:
        copies = [archive["x"], file["x"][()], scipy.io.loadmat(shell / "x.mat")["x"]]
    copies += [scipy.io.mmread(shell / name) for name in ("x.mtx", "x.mtx.gz")]
    copies += [np.loadtxt(shell / name) for name in ("x.csv", "x.tsv", "x.txt", "x.csv.gz")]
    assert {copy.tobytes() for copy in copies} == {np.load(shell / "x.npy").tobytes()}


@pytest.mark.parametrize("dtype", "dDfF")
@pytest.mark.parametrize("suffix", OUTPUTS)
def test_outputs_round_trip_every_bit(tmp_path, suffix, dtype):
    limits = np.finfo(dtype)
    values = [-0.0, 0.0, 1 / 3, -0.0, limits.smallest_subnormal, -limits.max, 1 + limits.eps, 2]
    x = np.array(values, limits.dtype).view(dtype).reshape(-1, 2)
    write(tmp_path / f"x.{suffix}", x)
    assert read_file(tmp_path / f"x.{suffix}").astype(complex).tobytes() == x.astype(complex).tobytes()


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path):
    (tmp_path / "x.npy").write_text("old")
    with pytest.raises(ValueError, match="allow_pickle"):
        write(tmp_path / "x.npy", np.array([None]))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_npy_is_memory_mapped(tmp_path):
    np.save(tmp_path / "a.npy", np.eye(3))
    assert isinstance(read_file(tmp_path / "a.npy").base, np.memmap)


@pytest.mark.parametrize(
    "content",
    [
        f"{BANNER}array real general\n2 2\n1.5D+02\n+2\n% remark\n\n0\n0.4+001 ",
        f"\n{BANNER.upper()}COORDINATE REAL GENERAL\r\n2\t2\t4\r\n1 1 100\r\n2 1 2\r\n1 1 50\r\n2 2 4",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_matrix_market_as_people_save_it(tmp_path, content, encoding):
    (tmp_path / "a.mtx").write_bytes(content.encode(encoding))
    assert_array_equal(read_file(tmp_path / "a.mtx"), [[150, 0], [2, 4]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("array real general\n2 1\n1,5\n2\n", "line 3, column 1: '1,5' is not a number"),
        ("array real general\n2 1\n1 3\n2 4\n", "line 3: '1 3' is not the 1 real"),
        ("array real general\n1 1\n1\n2\n", "line 4: more than the 1 entries"),
        ("array real general\n1 1\nnan\n", "line 3, column 1: 'nan' is not a finite number"),
        ("array real symmetric\n2 2\n1\n2\n", "truncated: its header declares 3 entries"),
        ("array real symmetric\n2 3\n", "line 2: a symmetric matrix cannot be 2 x 3"),
        ("array real\n2 2\n", "lines 1 and 2 are no Matrix Market header"),
        ("coordinate real general\n2 2 1\n0 1 5\n", "line 3: the position is outside"),
        ("coordinate real general\n2 2 1\n1 1 5 6\n", "line 3: '1 1 5 6' is not the 3 real"),
        ("coordinate real symmetric\n2 2 2\n2 1 5\n1 2 5\n", "line 4: this entry's mirror image"),
    ],
)
def test_damaged_matrix_market_is_refused(tmp_path, content, message):
    (tmp_path / "a.mtx").write_text(BANNER + content)
    with pytest.raises(InputError, match=message):
        read_file(tmp_path / "a.mtx")


@pytest.mark.parametrize("name", ["a.rua", "a.txt"])
def test_harwell_boeing_is_refused_by_name(tmp_path, name):
    scipy.io.hb_write(tmp_path / name, scipy.sparse.csc_array(np.eye(3)))
    with pytest.raises(InputError, match="it is a Harwell-Boeing"):
        read_file(tmp_path / name)


class Trap:
    """Makes a file if it is ever unpickled."""

    def __reduce__(self):
        return open, ("unpickled", "w")


def test_bad_files_are_refused_with_their_cause(shell):
    job, huge = shell.system(), (3_000_000, 3_000_000)
    trap = np.array([Trap()])
    np.save(shell / "objects.npy", trap)
    np.savez(shell / "objects.npz", a=trap)
    np.save(shell / "words.npy", [["a"]])
    np.save(shell / "stack.npy", np.ones((2, 12, 12)))
    np.savez(shell / "two.npz", K=np.eye(12), M=np.eye(12))
    scipy.io.savemat(shell / "huge.mat", {"A": scipy.sparse.csc_array((2**31 - 1, 10_000))})
    scipy.sparse.save_npz(shell / "huge-sparse.npz", scipy.sparse.coo_array(huge))
    with zipfile.ZipFile(shell / "huge.npz", "w") as archive:
        archive.writestr("a.npy", npy_header(huge))
    with h5py.File(shell / "huge.h5", "w") as file:
        file.create_dataset("A", huge, "f8", chunks=(64, 64))
    contents = {
        "a.pkl": pickle.dumps(Trap()),
        "huge.npy": npy_header(huge),
        "huge.mtx": f"{BANNER}coordinate real general\n{huge[0]} {huge[1]} 1\n1 1 1\n".encode(),
        "many.mtx": f"{BANNER}coordinate real general\n2 2 {10**14}\n1 1 1\n".encode(),
        "bare.mtx": b"2 2 2\n1 1 1\n2 2 1\n",
        "cut.npy": (shell / "a.npy").read_bytes()[:-8],
        "cut.npz": (shell / "two.npz").read_bytes()[:-30],
        "cut.csv.gz": gzip.compress(b"1,2\n3,4\n")[:-9],
    }
    for name, content in contents.items():
        (shell / name).write_bytes(content)
    causes = {
        **dict.fromkeys(["objects.npy", "objects.npz", "a.pkl"], "never loaded"),
        **dict.fromkeys([path.name for path in shell.folder.glob("huge*")] + ["many.mtx"], "header declares"),
        "words.npy": "not numbers",
        "stack.npy": "has to be a matrix",
        "two.npz": "it holds K, M. Choose one as two.npz:NAME",
        "two.npz:C": "no array 'C'",
        "a.npy:A": "leave out ':A'",
        "bare.mtx": "banner",
        "cut.npy": "truncated",
        "cut.npz": "damaged or truncated zip archive",
        "cut.csv.gz": "ended before",
        "absent.npy": "No such file",
        ".": "a folder",
    }
    np.save(shell / "long.npy", np.ones(huge[0], bool))
    jobs = [job | {"a": a, "output": f"x{i}.npy"} for i, a in enumerate(causes)]
    sides = {"huge.h5": "long.npy", "many.mtx": "pair.npy"}  # so that the shapes agree
    np.save(shell / "pair.npy", np.ones(2))
    results = shell.batch([job | {"b": sides.get(job["a"], job["b"])} for job in jobs], status=1)
    for result, (name, cause) in zip(results, causes.items(), strict=True):
        assert name.partition(":")[0] in result["error"]
        assert cause in result["error"]
        assert result["error_type"] == "InputError"
    assert not (shell / "unpickled").exists()
    assert not list(shell.folder.glob("x*"))


CONTAINERS = {
    "h5": save_hdf5,
    "npz": lambda path, **arrays: np.savez(path, **arrays),
    "mat": lambda path, **arrays: scipy.io.savemat(path, arrays),
}


def test_a_file_with_other_content_is_refused_before_any_work(shell):
    job, x = shell.system(), np.ones(12)
    for suffix, save in CONTAINERS.items():
        save(shell / f"more.{suffix}", x=x, mesh=x)
        save(shell / f"other.{suffix}", mesh=x)
        save(shell / f"own.{suffix}", x=x)
        (shell / f"empty.{suffix}").touch()
    save_hdf5(shell / "group.h5", **{"x/mesh": x})
    save_hdf5(shell / "annotated.h5", x=x)
    with h5py.File(shell / "annotated.h5", "a") as file:
        file.attrs["author"] = "me"
    scipy.io.savemat(shell / "struct.mat", {"x": {"mesh": x}})
    (shell / "octave.mat").write_text("# Created by Octave\n# name: mesh\n1\n")
    (shell / "notes").write_text('{"mesh": 1}')
    kept = {path: path.read_bytes() for path in shell.folder.iterdir() if path.stem not in ("own", "empty")}

    names = [path.name for path in kept if path.suffix[1:] in CONTAINERS]
    jobs = [job | {"a": "absent.npy", "output": name} for name in names] + [job | {"save_factors": "notes"}]
    good = [job | {"output": f"{stem}.{suffix}"} for stem in ("own", "empty") for suffix in CONTAINERS]
    results = shell.batch(jobs + good, status=1)
    assert all("will not overwrite" in result["error"] for result in results[: len(jobs)])
    assert all(result["status"] == "ok" for result in results[len(jobs) :])
    for flag in "--report", "--save-factors":
        assert "will not overwrite" in shell.error("solve", "a.npy", "b.npy", "-o", "x.npy", flag, "more.h5")
    assert kept == {path: path.read_bytes() for path in kept}
    assert not (shell / "x.npy").exists()


def test_arrays_that_arrive_during_the_solve_are_kept(tmp_path):
    np.savez(tmp_path / "x.npz", mesh=np.ones(3))
    with pytest.raises(OutputError, match="will not overwrite"):
        write(tmp_path / "x.npz", np.ones(3))
    assert [path.name for path in tmp_path.iterdir()] == ["x.npz"]
    assert list(np.load(tmp_path / "x.npz")) == ["mesh"]
