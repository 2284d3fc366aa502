"""A stand-in for the little that our ops ask of a ROCm build of torch: tensors on a GPU, the
current stream, and the vendor's product. It changes the process for good."""

import ctypes
import tempfile
from pathlib import Path

import pytest
import torch
import torch._inductor.scheduler
from torch.utils._pytree import tree_map_only

from support import hip

needs_idle_cuda_build = pytest.mark.skipif(
    torch.cuda.is_available() or not torch.version.cuda,
    reason="the stand-in needs a CUDA build of torch that finds no GPU",
)

_GPU_LIBRARY = """
    #include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
    using Tensor = AtenTensorHandle;
    static Tensor onHost(Tensor tensor) {
      void *data; int64_t rank, *sizes, *strides; int32_t type;
      aoti_torch_get_data_ptr(tensor, &data), aoti_torch_get_dim(tensor, &rank);
      aoti_torch_get_sizes(tensor, &sizes), aoti_torch_get_strides(tensor, &strides);
      aoti_torch_get_dtype(tensor, &type);
      aoti_torch_create_tensor_from_blob(data, rank, sizes, strides, 0, type,
                                         aoti_torch_device_type_cpu(), -1, &tensor);
      return tensor;
    }
    extern "C" {
    void *streams[2];
    int products, (*await)(void *stream);
    int aoti_torch_get_current_cuda_stream(int device, void **stream) {
      return *stream = streams[device], 0;
    }
    int aoti_torch_cuda_mm_out(Tensor out, Tensor a, Tensor b) {
      ++products, await(streams[0]);
      return aoti_torch_cpu_mm_out(onHost(out), onHost(a), onHost(b));
    }
    int aoti_torch_cuda_bmm_out(Tensor out, Tensor a, Tensor b) {
      ++products, await(streams[0]);
      return aoti_torch_cpu_bmm_out(onHost(out), onHost(a), onHost(b));
    }
    int aoti_torch_cuda_addmm_out(Tensor out, Tensor bias, Tensor a, Tensor b, double x, double y) {
      ++products, await(streams[0]);
      return aoti_torch_cpu_addmm_out(onHost(out), onHost(bias), onHost(a), onHost(b), x, y);
    }
    }
"""


def _tensor_at(address, device, sizes, strides, dtype):
    length = torch.empty_strided(sizes, strides, dtype=dtype, device="meta").untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(address, device, length.nbytes())
    if device.type == "cpu":
        return torch.empty(0, dtype=dtype).set_(storage, 0, sizes, strides)
    layout = {"size": sizes, "stride": strides, "storage_offset": 0, "dtype": dtype}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def on_host(values):
    """Views of the same memory."""

    def view(tensor):
        layout = tensor.shape, tensor.stride(), tensor.dtype
        return _tensor_at(tensor.data_ptr(), torch.device("cpu"), *layout)

    return tree_map_only(torch.Tensor, view, values)


def on_gpu(values, device="cuda:0"):
    def copy(tensor):
        placed = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device
        )
        on_host(placed).copy_(tensor)
        return placed

    return tree_map_only(torch.Tensor, copy, values)


class RocmTorch:
    """The GPU's tensors lie in `size` bytes from `memory` on, which the host must reach too. None
    is used twice. `wait` is a C function that waits for a stream."""

    def __init__(self, memory, size, wait):
        root = Path(torch.__path__[0])
        flags = f"-I{root / 'include'}", root / "lib/libtorch_cpu.so"
        with tempfile.TemporaryDirectory() as folder:
            path = hip.build_library(_GPU_LIBRARY, folder, *flags, name="libtorch_hip.so")
            library = ctypes.CDLL(path)
        ctypes.c_void_p.in_dll(library, "await").value = ctypes.cast(wait, ctypes.c_void_p).value
        self.streams = (ctypes.c_uint64 * 2).in_dll(library, "streams")
        self.products = ctypes.c_int.in_dll(library, "products")
        self._next, self._end = memory, memory + size

        torch.version.hip = "a stand-in"
        torch.cuda._lazy_init = lambda: None
        torch._C._ensureCUDADeviceGuardSet()
        # With these, Inductor compiles and runs a graph that leaves no kernel to Triton.
        torch._inductor.scheduler.has_triton = lambda: True
        for name in ("_exchange_device", "_maybe_exchange_device", "set_device"):
            setattr(torch.cuda, name, lambda _: 0)
        self._kernels = torch.library.Library("aten", "IMPL")
        self._kernels.impl("empty_strided", self._allocate, "CUDA")

    def _allocate(self, sizes, strides, *, dtype, device, **_):
        tensor = _tensor_at(self._next, device, sizes, strides, dtype)
        self._next += (tensor.untyped_storage().nbytes() // 256 + 1) * 256
        assert self._next <= self._end
        return tensor
