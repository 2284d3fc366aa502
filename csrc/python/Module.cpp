#include "Runtime/Compiler.h"
#include "Runtime/DiskCache.h"
#include "python/Binding.h"

namespace fly {
namespace {

using runtime::Compiler, runtime::Device, runtime::Listing, runtime::TextKernel;

Layout makeLayout(uintptr_t address, const std::optional<std::string> &dtype,
                  std::vector<int64_t> sizes, std::vector<int64_t> strides) {
  if (sizes.size() != strides.size())
    throw py::value_error("expected as many strides as sizes");
  return {address, dtype ? &runtime::ScalarType::named(*dtype) : nullptr, std::move(sizes),
          std::move(strides)};
}

void bindRuntime(py::module_ &module) {
  py::class_<Layout>(module, "Layout")
      .def(py::init(&makeLayout), py::arg("address"), py::arg("dtype") = py::none(),
           py::arg("sizes") = py::tuple(), py::arg("strides") = py::tuple());
  py::class_<Device, std::unique_ptr<Device, py::nodelete>>(module, "Device")
      .def_property_readonly("chip",
                             [](const Device &x) { return x.isGpu() ? x.chip.name : "cpu"; })
      .def_property_readonly("target", &Device::target)
      .def_readonly("processors", &Device::processors)
      .def_readonly("shared_bytes", &Device::sharedBytes)
      .def_readonly("description", &Device::description);
  module.def("device", &Device::get, py::arg("runtime"), py::arg("ordinal"),
             py::return_value_policy::reference, WithoutGil());
  module.def("launch_count", &runtime::launchCount);
  module.def("cache_folder", [] {
    return py::reinterpret_steal<py::str>(
        PyUnicode_DecodeFSDefault(runtime::cacheFolder().c_str()));
  });
}

void bindCompiler(py::module_ &module) {
  module.def("build_id", [] { return Compiler::get().buildId(); }, WithoutGil());
  module.def("llvm_version", [] { return Compiler::get().llvmVersion(); }, WithoutGil());
  module.def("chips", [] { return Compiler::get().chips(); }, WithoutGil());
  module.def(
      "check_chip", [](const std::string &chip) { Compiler::get().checkChip(chip); }, WithoutGil());

  py::class_<Listing>(module, "Listing")
      .def_readonly("llvm", &Listing::llvm)
      .def_readonly("assembly", &Listing::assembly)
      .def_readonly("turn_size", &Listing::turnSize)
      .def_readonly("lane_registers", &Listing::laneRegisters)
      .def_readonly("most_waves", &Listing::mostWaves)
      .def_property_readonly("name", [](const Listing &x) { return x.binary.name; })
      .def_property_readonly("binary", [](const Listing &x) { return py::bytes(x.binary.code); })
      .def_property_readonly("threads", [](const Listing &x) { return x.binary.blockThreads; })
      .def_property_readonly("item_size", [](const Listing &x) { return x.binary.itemSize; })
      .def_property_readonly("shared", [](const Listing &x) { return x.binary.sharedBytes; })
      .def("work", [](const Listing &x, const std::vector<int64_t> &sizes) {
        return x.binary.work.evaluate(sizes);
      });
  module.def(
      "compile",
      [](const std::string &kernel, const std::string &chip) {
        return Compiler::get().list(kernel, chip);
      },
      WithoutGil());

  module.def(
      "keep_variant",
      [](const std::string &kernel, const std::string &chip, int64_t variant) {
        Compiler::get().keepVariant(kernel, chip, variant);
      },
      WithoutGil());

  py::class_<TextKernel>(module, "TextKernel")
      .def_readonly("name", &TextKernel::name)
      .def_readonly("written", &TextKernel::written)
      .def(
          "launch",
          [](TextKernel &kernel, const std::vector<Layout> &layouts,
             const std::vector<int64_t> &numbers, Device &device, const std::string &chip,
             uintptr_t stream) {
            // NOLINTNEXTLINE(performance-no-int-to-ptr)
            runtime::Queue queue = {reinterpret_cast<void *>(stream), hostThreads()};
            kernel.launch(tensorsOf(layouts), numbers, device, chip, queue);
          },
          WithoutGil());
  module.def(
      "parse_kernel", [](const std::string &text) { return Compiler::get().parse(text); },
      WithoutGil());
}

} // namespace

std::vector<runtime::Tensor> tensorsOf(const std::vector<Layout> &layouts) {
  std::vector<runtime::Tensor> tensors;
  tensors.reserve(layouts.size());
  for (const auto &[address, type, sizes, strides] : layouts)
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    tensors.push_back({reinterpret_cast<void *>(address), type, sizes, strides});
  return tensors;
}

} // namespace fly

PYBIND11_MODULE(_C, module) { // NOLINT(clang-diagnostic-reserved-identifier)
  fly::bindRuntime(module);
  fly::bindCompiler(module);
  fly::bindDLPack(module);
  fly::bindOps(module);
  fly::bindRegions(module);
}
