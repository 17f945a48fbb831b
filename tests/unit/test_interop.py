"""Arrays of other libraries."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from support import assert_contract, normal

import tcsolve
from tcsolve.device import device_of
from tcsolve.matrix.inputs.validation import unwrap


class Foreign:
    """An array that offers DLPack and its namespace, and nothing else."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda x: Foreign(device_of(x).xp.from_dlpack(x)))


def test_dlpack_arrays_come_in_without_a_copy_and_go_back(put):
    a, b = put(normal(30, 30)), normal(30)
    assert device_of(a).xp.shares_memory(unwrap(Foreign(a), "a")[0], a)
    x = tcsolve.solve(Foreign(a), Foreign(put(b)), precision="fp16")
    assert type(x.array) is type(a)
    assert_contract(a, x.array, b)


def test_a_sparse_matrix_is_refused_with_advice():
    with pytest.raises(ValueError, match="toarray"):
        tcsolve.solve(scipy.sparse.eye_array(3), np.ones(3))
