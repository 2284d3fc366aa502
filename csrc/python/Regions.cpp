#include "Runtime/Regions.h"

#include "Runtime/Compiler.h"
#include "python/Binding.h"

namespace fly {
namespace {

using runtime::Regions;

Regions &regions() { return runtime::Compiler::get().regions(); }

struct Example {
  Example(std::vector<Layout> layouts, std::vector<int64_t> sizes, bool general)
      : layouts(std::move(layouts)), tensors(tensorsOf(this->layouts)), sizes(std::move(sizes)),
        general(general) {
    for (const runtime::Tensor &tensor : tensors)
      if (!tensor.type)
        throw py::value_error("an example's tensors need dtypes");
  }
  Example(const Example &) = delete;

  runtime::Example view() const { return {tensors, sizes, general}; }

  std::vector<Layout> layouts;
  std::vector<runtime::Tensor> tensors;
  std::vector<int64_t> sizes;
  bool general;
};

/// As `fly_torch._frontend.sizes` has them.
py::list formulasOf(const std::vector<runtime::SizeFormula> &sizes) {
  constexpr std::array kNames = {"", "s", "+", "*", "//", "%", "min", "max"};
  py::list formulas;
  for (const runtime::SizeFormula &size : sizes) {
    py::list parts = formulasOf(size.operands);
    if (size.operands.empty())
      parts.append(size.value);
    parts.insert(0, kNames.at(static_cast<size_t>(size.kind)));
    formulas.append(size.isConstant() ? py::object(parts[1]) : py::tuple(parts));
  }
  return formulas;
}

py::bytes buildExecutable(const std::string &description, const std::string &chip,
                          const std::vector<const Example *> &examples) {
  std::vector<runtime::Example> views;
  views.reserve(examples.size());
  for (const Example *example : examples)
    views.push_back(example->view());
  std::string bytes;
  {
    py::gil_scoped_release released;
    bytes = serialize(regions().buildAhead(description, chip, views));
  }
  return bytes;
}

} // namespace

void bindRegions(py::module_ &module) {
  py::class_<Example>(module, "Example")
      .def(py::init<std::vector<Layout>, std::vector<int64_t>, bool>(), py::arg("layouts"),
           py::arg("sizes"), py::arg("general") = false);
  using Step = runtime::FusedGraph::Step;
  py::class_<Step>(module, "FusedStep")
      .def_readonly("description", &Step::description)
      .def_readonly("inputs", &Step::inputs)
      .def_readonly("symbols", &Step::symbols)
      .def_property_readonly("shape", [](const Step &step) { return formulasOf(step.shape); })
      .def_readonly("ids", &Step::ids)
      .def_readonly("replaces", &Step::replaces)
      .def_readonly("sources", &Step::sources)
      .def_readonly("targets", &Step::targets);
  py::class_<runtime::FusedGraph>(module, "FusedGraph")
      .def_readonly("steps", &runtime::FusedGraph::steps)
      .def_readonly("reasons", &runtime::FusedGraph::reasons);
  using Interface = Regions::Interface;
  py::class_<Interface::Output>(module, "Output")
      .def_readonly("dtype", &Interface::Output::dtype)
      .def_property_readonly("shape",
                             [](const Interface::Output &each) { return formulasOf(each.shape); })
      .def_readonly("order", &Interface::Output::order);
  py::class_<Interface>(module, "Interface")
      .def_readonly("device", &Interface::device)
      .def_readonly("size_count", &Interface::sizeCount)
      .def_readonly("outputs", &Interface::outputs)
      .def_readonly("target_count", &Interface::targetCount)
      .def_readonly("has_product", &Interface::hasProduct);
  py::class_<Regions::Sources::Kernel>(module, "Source")
      .def_readonly("text", &Regions::Sources::Kernel::text)
      .def_readonly("located", &Regions::Sources::Kernel::located)
      .def_readonly("sizes", &Regions::Sources::Kernel::sizes);
  py::class_<Regions::Sources>(module, "Sources")
      .def_readonly("kernels", &Regions::Sources::kernels)
      .def_readonly("unfused", &Regions::Sources::unfused)
      .def_readonly("workspace", &Regions::Sources::workspace)
      .def_readonly("parts", &Regions::Sources::parts);
  using FirstCall = Regions::FirstCall;
  py::class_<FirstCall::Input>(module, "FirstInput")
      .def_readonly("dtype", &FirstCall::Input::dtype)
      .def_readonly("sizes", &FirstCall::Input::sizes)
      .def_readonly("strides", &FirstCall::Input::strides)
      .def_readonly("is_host_scalar", &FirstCall::Input::isHostScalar);
  py::class_<FirstCall>(module, "FirstCall")
      .def_readonly("description", &FirstCall::description)
      .def_readonly("inputs", &FirstCall::inputs)
      .def_readonly("numbers", &FirstCall::numbers)
      .def_readonly("kernels", &FirstCall::kernels);

  using Integers = std::vector<int64_t>;
  module.def("fuse", [](const std::string &text) { return regions().fuse(text); }, WithoutGil());
  module.def(
      "interface_of",
      [](const std::string &description) { return regions().interfaceOf(description); },
      WithoutGil());
  module.def(
      "on_device",
      [](const std::string &description, const std::string &device, const Integers &hostScalars) {
        return regions().onDevice(description, device, hostScalars);
      },
      WithoutGil());
  module.def(
      "reordered",
      [](const std::string &description, const Integers &order) {
        return regions().reordered(description, order);
      },
      WithoutGil());
  module.def(
      "with_variant",
      [](const std::string &description, const Integers &sizes, int64_t variant) {
        return regions().withVariant(description, sizes, variant);
      },
      WithoutGil());
  module.def(
      "attends",
      [](const std::string &chip, const std::string &dtype, int64_t queries, int64_t depth,
         int64_t columns) { return regions().attends(chip, dtype, queries, depth, columns); },
      WithoutGil());
  module.def(
      "sources_of",
      [](const std::string &description, const std::string &chip, const Example &example) {
        return regions().sourcesOf(description, chip, example.view());
      },
      WithoutGil());
  module.def(
      "products_built", [](const std::string &chip) { return regions().productsBuilt(chip); },
      WithoutGil());
  module.def("build_executable", &buildExecutable);
}

} // namespace fly
