"""The numba pipelines, which depend on numba's internals."""

import numpy as np
from numba import njit, prange
from numba.core.codegen import JITCodeLibrary

from wikikg_scale.kernels.jit import compile_subroutine
from wikikg_scale.kernels.pipelines import EntryPointPipeline


def test_only_entry_point_gets_machine_code(monkeypatch):
    @compile_subroutine
    def square(x):
        return x * x

    @njit(parallel=True, pipeline_class=EntryPointPipeline)
    def square_in_place(values):
        for index in prange(len(values)):
            values[index] = square(values[index])

    names = []
    generate_code = JITCodeLibrary._finalize_specific
    monkeypatch.setattr(JITCodeLibrary, "_finalize_specific", lambda x: names.append(x.name) or generate_code(x))
    values = np.arange(4.0)
    square_in_place(values)
    assert values.tolist() == [0, 1, 4, 9]
    assert [name for name in names if "square" in name or "gufunc" in name] == [square_in_place.__qualname__]
