"""The llama.cpp library: starting it, loading a model, and the errors that explain a failure."""

import ctypes
import os
import threading
from collections import deque
from contextlib import ExitStack
from pathlib import Path

import llama_cpp

from gnusnode.base.errors import ModelError

_LIBRARY = Path(llama_cpp.llama_cpp._lib._name)
# Through llama.cpp, since `llama_cpp._ggml` loads a second copy, with its own back ends.
ggml = ctypes.CDLL(str(_LIBRARY))
ggml.ggml_backend_reg_by_name.restype = ggml.ggml_backend_dev_by_type.restype = ctypes.c_void_p
ggml.ggml_backend_dev_description.restype = ctypes.c_char_p

_ERROR = 4  # GGML_LOG_LEVEL_ERROR
_GPU, _INTEGRATED_GPU = 1, 2  # of `ggml_backend_dev_type`
_NO_DEVICES = (ctypes.c_void_p * 1)()
_errors: deque[bytes] = deque(maxlen=8)
_starting = threading.Lock()


def _keep_errors(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    if level == _ERROR:
        _errors.append(text)


_callback = llama_cpp.llama_log_callback(_keep_errors)


def listen() -> None:
    """Silence the log, and forget earlier errors."""
    llama_cpp.llama_log_set(_callback, ctypes.c_void_p())
    _errors.clear()


def cause() -> str:
    """The first error since `listen` or the last call: later ones only say that it failed."""
    text = _errors[0].decode(errors="replace") if _errors else "llama.cpp gave no cause"
    _errors.clear()
    function, _, rest = text.partition(": ")
    return (rest if rest and " " not in function else text).strip().rstrip(".")


def start() -> None:
    """Load the best CPU back end and any for a GPU. llama.cpp would try the working folder."""
    listen()
    with _starting:
        if not ggml.ggml_backend_reg_count():
            ggml.ggml_backend_load_all_from_path(os.fsencode(_LIBRARY.parent))
        if not ggml.ggml_backend_reg_by_name(b"CPU"):
            raise ModelError(f"{_LIBRARY.parent} holds no build of llama.cpp for this CPU.")
        llama_cpp.llama_backend_init()


def is_portable() -> bool:
    """Whether it was built for several CPUs, as deploy/llama.cmake has it."""
    return any(_LIBRARY.parent.glob("libggml-cpu-*.so"))


def gpu() -> str | None:
    """The name of the first GPU that llama.cpp would use. It prefers one with its own memory."""
    start()
    device = ggml.ggml_backend_dev_by_type(_GPU) or ggml.ggml_backend_dev_by_type(_INTEGRATED_GPU)
    if not device:
        return None
    name: bytes = ggml.ggml_backend_dev_description(ctypes.c_void_p(device))
    return name.decode(errors="replace")


def model_params(gpu_layers: int) -> llama_cpp.llama_model_params:
    params: llama_cpp.llama_model_params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = gpu_layers
    if not gpu_layers:  # llama.cpp would still send its long passes to a GPU
        params.devices = ctypes.addressof(_NO_DEVICES)  # type: ignore[assignment]
    return params


def load_weights(
    path: Path, params: llama_cpp.llama_model_params, owned: ExitStack
) -> llama_cpp.llama_model_p:
    """They are freed when `owned` closes."""
    start()
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise ModelError(f"Cannot load {path}: {cause()}.")
    owned.callback(llama_cpp.llama_model_free, model)
    return llama_cpp.llama_model_p(model)


def new_context(
    path: Path, model: llama_cpp.llama_model_p, params: llama_cpp.llama_context_params
) -> llama_cpp.llama_context_p:
    context = llama_cpp.llama_init_from_model(model, params)
    if not context:
        raise ModelError(f"Cannot run {path}: {cause()}.")
    return llama_cpp.llama_context_p(context)
