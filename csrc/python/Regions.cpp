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
  py::class_<Regions::Rejection>(module, "Rejection")
      .def_readonly("node", &Regions::Rejection::node)
      .def_readonly("reason", &Regions::Rejection::reason)
      .def_readonly("eager_refuses", &Regions::Rejection::eagerRefuses);
  py::class_<Regions::Sources::Kernel>(module, "Source")
      .def_readonly("text", &Regions::Sources::Kernel::text)
      .def_readonly("sizes", &Regions::Sources::Kernel::sizes);
  py::class_<Regions::Sources>(module, "Sources")
      .def_readonly("kernels", &Regions::Sources::kernels)
      .def_readonly("unfused", &Regions::Sources::unfused);

  module.def(
      "describe", [](const std::string &region) { return regions().describe(region); },
      WithoutGil());
  module.def(
      "check_region",
      [](const std::string &description, const Example &example) {
        return regions().check(description, example.view());
      },
      WithoutGil());
  module.def(
      "sources_of",
      [](const std::string &description, const std::string &chip, const Example &example) {
        return regions().sourcesOf(description, chip, example.view());
      },
      WithoutGil());
  module.def("build_executable", &buildExecutable);
}

} // namespace fly
