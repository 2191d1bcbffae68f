"""numba compiler pipelines that optimise a kernel and generate its machine code once.

numba links each function's callees into its LLVM module, optimises that module and generates machine code for it. It
does so at every level of the call tree, and three more times for the wrappers of a `prange` loop, although only the
entry point's machine code ever runs. These pipelines keep all other modules as LLVM IR.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler import Compiler
from numba.core.registry import cpu_target

log = logging.getLogger("wikikg_scale")


class _LinkOnlyLibrary(JITCodeLibrary):
    """An LLVM module that is only linked into other modules."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout

    def _optimize_final_module(self) -> None:
        """Do nothing: the entry point's module is optimised after linking."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _LinkOnlyCodegen(JITCPUCodegen):
    """Creates `_LinkOnlyLibrary`s for the target machine of `codegen`."""

    _library_class = _LinkOnlyLibrary

    def __init__(self, codegen: JITCPUCodegen) -> None:
        vars(self).update(vars(codegen))

    def set_env(self, env_name: str, env: Any) -> None:
        """Do nothing: a module without machine code has no global variable to set."""


@cache
def _get_link_only_codegen() -> _LinkOnlyCodegen:
    return _LinkOnlyCodegen(cpu_target.target_context.codegen())


class SubroutinePipeline(Compiler):
    """Compiles a function that only other compiled code calls."""

    def __init__(self, typing_context: Any, target_context: Any, *arguments: Any) -> None:
        target_context.refresh()  # compiles numba's runtime, which needs machine code
        super().__init__(
            typing_context, target_context.subtarget(_internal_codegen=_get_link_only_codegen()), *arguments
        )


class EntryPointPipeline(SubroutinePipeline):
    """Compiles a function that Python calls."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        _log_compilation()
        self.state.library = cpu_target.target_context.codegen().create_library(function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


@cache
def _log_compilation() -> None:
    log.info("Compiling the CPU kernels as they are first needed. Later commands load them from numba's cache.")
