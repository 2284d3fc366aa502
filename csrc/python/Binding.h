// The Python module, `fly_torch._C`. It is the only part that is built for each Python, and it
// links nothing but the runtime.
#pragma once

#include "Runtime/Device.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace fly {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// A `runtime::Tensor` that owns its sizes and strides.
struct Layout {
  uintptr_t address = 0;
  const runtime::ScalarType *type = nullptr;
  std::vector<int64_t> sizes, strides;
};

/// They last as long as the layouts do.
std::vector<runtime::Tensor> tensorsOf(const std::vector<Layout> &layouts);

/// Torch's thread pool, once the ops are loaded.
runtime::ParallelFor hostThreads();

void bindDLPack(py::module_ &module);
void bindOps(py::module_ &module);
void bindRegions(py::module_ &module);

} // namespace fly
