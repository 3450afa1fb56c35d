"""A .pte file in ExecuTorch's Python runtime.

That runtime gives all the methods of a loaded program the same arenas, so one method's temporaries
overwrite another's state, such as a KV cache. Each method therefore gets a program of its own,
unless the export has further arenas: those hold the buffers that its methods share on purpose.
"""

import contextlib
import importlib
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dlpack_bridge.integrations import _pte


class Runtime:
    def __init__(self, path: str) -> None:
        try:
            self._executorch = importlib.import_module("executorch.runtime").Runtime.get()
        except ImportError as error:
            raise ImportError(f"cannot import executorch ({error}); run: {_pte.INSTALL}") from error
        self.path = path
        # Not mapped: exporting to the same path again must not change a loaded program.
        self._data = Path(path).read_bytes()
        self.signatures = _pte.read_signatures(self._data, path)
        self._turn = threading.Lock()
        self._first = self._load_program()
        self._programs: dict[str, Any] = {}  # of the methods that have arenas to themselves
        self._shares_state = any(signature.arenas > 1 for signature in self.signatures.values())
        if self._shares_state:
            # Loading a method resets its state, which by then another may have written.
            for name in self.signatures:
                with contextlib.suppress(RuntimeError):  # raised again if the method is used
                    self._first.load_method(name)

    def _load_program(self) -> Any:
        try:
            return self._executorch.load_program(self._data)
        except RuntimeError as error:
            raise _pte.corrupt(self.path, error) from error
        except MemoryError as error:
            raise MemoryError(f"cannot allocate the memory that {self.path} plans") from error

    def _program_for(self, name: str) -> Any:
        if self._shares_state or not self.signatures[name].arenas:
            return self._first
        if name not in self._programs:
            self._programs[name] = self._load_program() if self._programs else self._first
        return self._programs[name]

    def load_method(self, name: str) -> Any:
        """The result is valid for as long as this object lives."""
        with self._turn:
            try:
                return self._program_for(name).load_method(name)
            except RuntimeError as error:
                raise RuntimeError(
                    f"ExecuTorch cannot load {_pte.label(name)} of {self.path} ({error}); its log "
                    "on stderr names the cause, such as a missing operator, back end or external "
                    "weight"
                ) from error

    def execute(self, method: Any, inputs: list[Any]) -> Sequence[Any]:
        with self._turn:
            outputs: Sequence[Any] = method.execute(inputs)  # cloned from the arenas
        return outputs
