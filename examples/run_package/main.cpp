// Runs a package that fly_torch.compile_and_package wrote, with no Python and no compiler:
//
//   run_package model.pt2 inputs.pt outputs.pt
//
// The last two are lists of tensors, as torch.save writes them. Linking fly-torch's ops library
// is all that our kernels need: it registers their op when it is loaded.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>
#include <iterator>

namespace {

std::vector<at::Tensor> readTensors(const std::string &path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "cannot read ", path);
  std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  c10::impl::GenericList list = torch::jit::pickle_load(bytes).toList();
  std::vector<at::Tensor> tensors;
  for (const c10::IValue &each : list.vec())
    tensors.push_back(each.toTensor());
  return tensors;
}

void writeTensors(const std::string &path, const std::vector<at::Tensor> &tensors) {
  std::vector<char> bytes = torch::jit::pickle_save(
      c10::ivalue::Tuple::create(std::vector<c10::IValue>(tensors.begin(), tensors.end())));
  std::ofstream file(path, std::ios::binary);
  TORCH_CHECK(file.write(bytes.data(), std::ssize(bytes)).flush(), "cannot write ", path);
}

} // namespace

int main(int count, char **arguments) {
  if (count != 4) {
    std::cerr << "usage: run_package MODEL.pt2 INPUTS.pt OUTPUTS.pt\n";
    return 2;
  }
  try {
    torch::inductor::AOTIModelPackageLoader model(arguments[1]);
    writeTensors(arguments[3], model.run(readTensors(arguments[2])));
  } catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
