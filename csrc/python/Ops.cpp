// Loads the ops' library, and answers it on the thread that called the op.
#include "Interpreter.h"
#include "Runtime/Library.h"
#include "python/Binding.h"

#include <atomic>

/// A scalar type reaches Python as torch's.
template <>
struct pybind11::detail::type_caster<fly::runtime::ScalarType> {
  static constexpr auto name = const_name("torch.dtype");

  static handle cast(const fly::runtime::ScalarType *type, return_value_policy, handle) {
    return getattr(module_::import("torch"), str(type->name)).release();
  }
};

namespace fly {
namespace {

std::atomic<runtime::ParallelFor> torchThreads = nullptr;
thread_local std::exception_ptr keptError;

class Python final : public Interpreter {
public:
  Program plan(std::string_view op, const std::vector<DirectArgument> &arguments) override {
    py::gil_scoped_acquire held;
    return planner(op, arguments).cast<Program>();
  }

  void tryToAllocate(const TensorArgument &tensor) override {
    py::gil_scoped_acquire held;
    py::module_::import("torch").attr("empty_strided")(tensor.sizes, tensor.strides,
                                                       py::arg("dtype") = tensor.type,
                                                       py::arg("device") = tensor.device);
  }

  std::exception_ptr takeError() override { return std::exchange(keptError, nullptr); }

  py::object planner;
};

auto &python = runtime::lasting<Python>();

void loadOps() {
  decltype(flyAttachInterpreter) *attach = nullptr;
  runtime::Library::openOwn("libfly_ops.so").bind(attach, "flyAttachInterpreter");
  torchThreads = attach(&python);
}

/// Stands around a Python kernel that C++ calls through the dispatcher.
py::object callKeepingError(const py::function &kernel, const py::object &standIn,
                            const py::args &arguments) {
  try {
    return kernel(*arguments);
  } catch (const py::error_already_set &) {
    keptError = std::current_exception();
    return standIn;
  }
}

} // namespace

runtime::ParallelFor hostThreads() { return torchThreads; }

void bindOps(py::module_ &module) {
  using Integers = std::vector<int64_t>;
  using Operands = std::vector<Program::Operand>;
  py::class_<TensorArgument>(module, "TensorArgument")
      .def_readonly("dtype", &TensorArgument::type)
      .def_readonly("device", &TensorArgument::device)
      .def_readonly("sizes", &TensorArgument::sizes)
      .def_readonly("strides", &TensorArgument::strides);
  py::class_<Program::Operand>(module, "Operand")
      .def(py::init<int64_t, bool, Integers, Integers, int64_t>());
  py::class_<Program::Step>(module, "Step").def(py::init<std::string, Operands, Integers>());
  py::class_<Program>(module, "Program")
      .def(py::init<bool, std::vector<Program::Step>, Operands, std::string>());

  module.def("load_ops", &loadOps);
  module.def("set_planner", [](const py::function &planner) { python.planner = planner; });
  module.def("call_keeping_error", &callKeepingError);
}

} // namespace fly
