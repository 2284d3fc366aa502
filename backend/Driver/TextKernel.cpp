#include "Driver/TextKernel.h"

#include "Driver/Compilation.h"
#include "Driver/Compiler.h"
#include "Driver/Signature.h"
#include "Driver/Threads.h"
#include "Driver/Views.h"

namespace fly {
namespace {

/// The kernel, with its tensors assumed to be aligned as given.
std::string withAlignments(StringRef kernel, ArrayRef<unsigned> alignments) {
  std::string text;
  onCompilerThread([&] {
    Compilation compilation;
    OwningOpRef<ModuleOp> module = compilation.parse(kernel);
    for (auto [argument, alignment] :
         llvm::zip(kernelOf(*module).getBody()->getArguments(), alignments)) {
      auto type = cast<BufferType>(argument.getType());
      argument.setType(BufferType::get(type.getContext(), type.getStorage(), type.getSizes(),
                                       type.getStrides(), alignment));
    }
    text = print(*module);
  });
  return text;
}

class ParsedKernel : public runtime::TextKernel {
public:
  explicit ParsedKernel(const std::string &source) : text(source) {
    onCompilerThread([&] {
      Compilation compilation;
      signature = Signature::of(kernelOf(*compilation.parse(text)));
    });
    name = signature.name;
    for (const Signature::Tensor &tensor : signature.tensors)
      written.push_back(tensor.written);
  }

  void launch(std::span<const runtime::Tensor> tensors, runtime::Integers given,
              runtime::Device &device, const std::string &chip, runtime::Queue queue) override {
    SmallVector<TensorView> views = viewsOf(tensors);
    SmallVector<int64_t> numbers = signature.bind(views, given), arguments;
    std::vector<unsigned> alignments;
    for (auto [tensor, view] : llvm::zip_equal(signature.tensors, views)) {
      arguments.push_back(reinterpret_cast<intptr_t>(view.data));
      alignments.push_back(std::min(tensor.alignment, view.alignment()));
    }
    arguments.append(numbers);
    const runtime::KernelBinary &binary = binaries.get({chip, alignments}, [&] {
      std::string aligned = withAlignments(text, alignments);
      return compileKernels(KernelText{aligned, aligned}, chip).front();
    });
    const runtime::Launcher &launcher = device.launcher(binary);
    if (int64_t work = binary.work.evaluate(numbers); work > 0)
      launcher(arguments, {}, work, queue);
  }

private:
  std::string text;
  Signature signature;
  runtime::OnceMap<std::pair<std::string, std::vector<unsigned>>, runtime::KernelBinary> binaries;
};

} // namespace

std::unique_ptr<runtime::TextKernel> parseTextKernel(const std::string &text) {
  return std::make_unique<ParsedKernel>(text);
}

} // namespace fly
