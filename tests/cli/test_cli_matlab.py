"""MATLAB files that hold more than plain arrays."""

import io
import struct

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

from tcsolve.io.errors import InputError
from tcsolve.io.source import Source
from tcsolve.io.system import readings

A, B = np.array([[2.0, 1], [5, 3]]), np.array([[4.0], [11]])
PROBLEM = {"name": "demo", "A": scipy.sparse.csc_array(A), "id": np.ones((1, 1)), "b": B, "aux": {"A": 2 * A}}


def save_7_3(path, variables):
    def add(group, name, value):
        if isinstance(value, dict):
            item, kind = group.create_group(name), "struct"
            for field in value:
                add(item, field, value[field])
        elif isinstance(value, str):
            item, kind = (
                group.create_dataset(name, data=np.frombuffer(value.encode("utf-16-le"), "u2")),
                "char",
            )
        elif scipy.sparse.issparse(value):
            item, kind = group.create_group(name), "double"
            item.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
            item["jc"] = value.indptr.astype("u8")
            if value.nnz:
                item.update(data=value.data, ir=value.indices.astype("u8"))
        else:
            item, kind = group.create_dataset(name, data=value.T if value.size else value.shape), "double"
            if not value.size:
                item.attrs["MATLAB_empty"] = np.uint8(1)
        item.attrs["MATLAB_class"] = np.bytes_(kind)

    with pytest.importorskip("h5py").File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            add(file, name, value)
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def element(kind, data):
    return struct.pack("=II", kind, len(data)) + data + bytes(-len(data) % 8)


def array_element(kind, name, shape, *content):
    dimensions = element(5, struct.pack("=2i", *shape)) if shape else b""
    flags = element(6, struct.pack("=II", kind, 0))
    return element(14, flags + dimensions + element(1, name) + b"".join(content))


def matlab_object(name, kind):
    """A string or a table: a variable without a shape, which points into the nameless one."""
    pointer = array_element(13, b"", (1, 1), element(6, bytes(4)))
    return array_element(17, name, None, element(1, b"MCOS"), element(1, kind), pointer)


def matrix(path, name="", role="A"):
    (reading,) = readings(Source.parse(path.name + name, role, path.parent), {})
    array = reading.load()
    assert array.shape == reading.shape
    return array


@pytest.fixture(params=[scipy.io.savemat, save_7_3], ids=["7", "7.3"])
def saved(request, tmp_path):
    def save(**variables):
        request.param(tmp_path / "a.mat", variables)
        return tmp_path / "a.mat"

    return save


def test_a_struct_gives_its_fields_a_and_b(saved):
    path = saved(Problem=PROBLEM)
    assert_array_equal(matrix(path), A, strict=True)
    assert_array_equal(matrix(path, role="b"), B, strict=True)
    assert_array_equal(matrix(path, ":Problem.A"), A)
    assert_array_equal(matrix(path, ":Problem.aux.A"), 2 * A)


def test_a_missing_or_doubtful_field_is_not_guessed(saved):
    with pytest.raises(InputError, match=r"no array 'b'; it holds Problem\.A, Problem\.id"):
        matrix(saved(Problem={"A": A, "id": B}), role="b")
    with pytest.raises(InputError, match=r"it holds K, Problem\.A\. Choose one"):
        matrix(saved(K=A, Problem=PROBLEM))


def test_a_variable_comes_before_a_field(saved):
    assert_array_equal(matrix(saved(A=3 * A, Problem=PROBLEM)), 3 * A)
    assert_array_equal(matrix(saved(K=A, options={"tol": B}, title="demo", unused=np.empty((0, 0)))), A)


def test_a_sparse_array_may_be_all_zero(saved):
    assert_array_equal(matrix(saved(K=scipy.sparse.csc_array((2, 3)))), np.zeros((2, 3)), strict=True)


@pytest.mark.parametrize("variables", [{"K": A}, {"Problem": PROBLEM}])
@pytest.mark.parametrize("objects", [b"", matlab_object(b"s", b"string") + matlab_object(b"t", b"table")])
def test_objects_and_functions_are_passed_over(tmp_path, variables, objects):
    stream = io.BytesIO()
    scipy.io.savemat(stream, variables)
    header, arrays = stream.getvalue()[:128], stream.getvalue()[128:]
    function = array_element(16, b"f", (1, 1), array_element(9, b"", (1, 1), element(2, b"\1")))
    workspace = array_element(9, b"", (1, 8), element(2, bytes(8)))
    (tmp_path / "a.mat").write_bytes(header + objects + arrays + function + workspace)
    assert_array_equal(matrix(tmp_path / "a.mat"), A)


def test_text_may_be_saved_as_mat(tmp_path):
    np.savetxt(tmp_path / "a.mat", A, fmt="%16.7e", delimiter="")
    assert_array_equal(matrix(tmp_path / "a.mat"), A)
