// The library's one exported function. Python sends it a request as JSON and gets JSON back, so the
// library needs no Python headers and serves every version. A compiled graph does not come this
// way: it calls the ops of RegionOps.cpp.
#include "Driver/Compiler.h"
#include "Driver/Targets.h"
#include "Driver/UnfusedProduct.h"
#include "Ops.h"
#include "Runtime/DiskCache.h"
#include "Support/Digest.h"
#include "Support/ForkSafeMutex.h"
#include "Support/Json.h"
#include "Support/Library.h"
#include "Torch.h"

#include "llvm/Config/llvm-config.h"

#include <deque>

namespace fly {
namespace {

/// The "tensors" of a request. One with no "dtype" is a bare address.
class Tensors {
public:
  explicit Tensors(const json::Value &request) {
    for (const json::Value &tensor : asArray(field(request, "tensors"))) {
      TensorView &view = views.emplace_back();
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      view.data = reinterpret_cast<void *>(asInteger(field(tensor, "address")));
      if (const json::Value *dtype = optionalField(tensor, "dtype")) {
        view.dtype = &DType::named(asString(*dtype));
        view.sizes = layouts.emplace_back(asIntegers(field(tensor, "sizes")));
        view.strides = layouts.emplace_back(asIntegers(field(tensor, "strides")));
      }
    }
  }

  SmallVector<TensorView> views;

private:
  std::deque<SmallVector<int64_t>> layouts;
};

json::Value info(const json::Value & /*request*/) {
  return json::Object{{"build", buildId()},
                      {"llvm", LLVM_VERSION_STRING},
                      {"cache", json::fixUTF8(cacheFolder())},
                      {"chips", json::Array(knownChips())}};
}

json::Value checkChip(const json::Value &request) {
  createTarget(asString(field(request, "chip")));
  return json::Object{};
}

Device &deviceOf(const json::Value &request) {
  return getDevice(asString(field(request, "runtime")),
                   static_cast<int>(asInteger(field(request, "ordinal"))));
}

json::Value device(const json::Value &request) {
  Device &device = deviceOf(request);
  return json::Object{{"chip", device.chip()}, {"description", device.description()}};
}

json::Value registerOps(const json::Value &request) {
  static std::once_flag once;
  std::call_once(once, [&] {
    registerRegionOps();
    registerDirectOps(reinterpret_cast<Planner *>(toHandle(asInteger(field(request, "planner")))));
  });
  return json::Object{};
}

/// The kernels that stand around the vendor's product.
json::Array unfusedKernels(const RegionGraph &region, SmallVector<TensorView> views,
                           ArrayRef<int64_t> sizes) {
  SmallVector<int64_t> shape = evaluateShape(region.product()->shape, sizes), strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), int64_t(1),
                      std::multiplies());
  views.push_back({nullptr, region.product()->dtype, shape, strides});
  UnfusedProduct parts(region);
  json::Array kernels;
  for (const std::optional<RegionPart> &part : {std::optional(parts.decode), parts.epilogue}) {
    if (!part)
      continue;
    auto inputs = llvm::map_to_vector(part->inputs, [&](size_t input) { return views[input]; });
    kernels.push_back(
        importKernel(part->region, Specializer(part->region).specialize(inputs, sizes)));
  }
  return kernels;
}

json::Value describe(const json::Value &request) {
  StringRef text = asString(field(request, "region"));
  return json::Object{{"description", digest(text) + text.str()}};
}

/// Checks a region against example inputs, and gives its description. With a "chip", gives what
/// would run there instead.
json::Value region(const json::Value &request) {
  StringRef text = asString(field(request, "region"));
  RegionGraph graph = RegionGraph::parse(text);
  Tensors tensors(request);
  SmallVector<int64_t> sizes = asIntegers(field(request, "sizes"));
  Specialization specialization = Specializer(graph).specialize(tensors.views, sizes);
  if (!optionalField(request, "chip")) {
    checkRegion(graph, specialization);
    return describe(request);
  }
  if (prefersUnfused(graph, specialization,
                     createTarget(asString(field(request, "chip")))->machine))
    return json::Object{{"unfused", unfusedKernels(graph, tensors.views, sizes)}};
  return json::Object{{"kernel", importKernel(graph, specialization)},
                      {"sizes", json::Array(specialization.sizeArguments(tensors.views, sizes))}};
}

json::Value compile(const json::Value &request) {
  Listings listings;
  KernelBinary binary = compileKernel(asString(field(request, "kernel")),
                                      asString(field(request, "chip")), &listings);
  return json::Object{{"name", binary.name},
                      {"llvm", listings.llvm},
                      {"assembly", listings.assembly},
                      {"binary", llvm::toHex(binary.code)},
                      {"threads", binary.blockThreads},
                      {"item_size", binary.itemSize},
                      {"turn_size", listings.turnSize},
                      {"shared", binary.sharedBytes},
                      {"work", binary.work.toJson()}};
}

/// A kernel that a user wrote or copied, with the binaries that its launches have needed.
struct UserKernel {
  std::string text;
  Signature signature;
  std::map<std::tuple<Device *, std::string, std::vector<unsigned>>, const LoadedKernel *> loaded;
};

UserKernel &userKernel(StringRef key, function_ref<UserKernel()> create) {
  static auto &kernels = *new llvm::StringMap<UserKernel>;
  std::scoped_lock lock(forkSafeMutex<UserKernel>());
  if (!kernels.contains(key))
    kernels.try_emplace(key, create());
  return kernels.find(key)->second;
}

json::Value parseKernel(const json::Value &request) {
  StringRef text = asString(field(request, "kernel"));
  Signature signature = readSignature(text);
  json::Array written;
  for (const Signature::Tensor &tensor : signature.tensors)
    written.push_back(tensor.written);
  userKernel(digest(text), [&] { return UserKernel{text.str(), signature, {}}; });
  return json::Object{
      {"key", digest(text)}, {"name", signature.name}, {"written", std::move(written)}};
}

json::Value launchKernel(const json::Value &request) {
  UserKernel &kernel = userKernel(asString(field(request, "key")),
                                  []() -> UserKernel { fail("no such kernel in this process"); });
  Tensors tensors(request);
  SmallVector<int64_t> numbers =
      kernel.signature.bind(tensors.views, asIntegers(field(request, "numbers")));
  SmallVector<int64_t> arguments;
  std::vector<unsigned> alignments;
  for (auto [tensor, view] : llvm::zip_equal(kernel.signature.tensors, tensors.views)) {
    arguments.push_back(reinterpret_cast<intptr_t>(view.data));
    alignments.push_back(std::min(tensor.alignment, view.alignment()));
  }
  arguments.append(numbers);

  Device &device = deviceOf(request);
  std::optional<StringRef> chosen = field(request, "chip").getAsString();
  std::tuple variant(&device, chosen ? chosen->str() : device.chip(), alignments);
  auto slot = [&](const LoadedKernel *fresh) {
    std::scoped_lock lock(forkSafeMutex<UserKernel>());
    return fresh ? kernel.loaded[variant] = fresh : kernel.loaded[variant];
  };
  const LoadedKernel *loaded = slot(nullptr);
  if (!loaded)
    loaded =
        slot(&loadKernel(withAlignments(kernel.text, alignments), device, std::get<1>(variant)));

  Queue queue = field(request, "torch_threads") == true ? Torch::hostQueue() : Queue();
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  queue.stream = reinterpret_cast<void *>(asInteger(field(request, "stream")));
  loaded->launch(arguments, numbers, queue);
  return json::Object{};
}

json::Value answer(StringRef text) {
  auto failure = [](StringRef kind, const std::exception &error) {
    return json::Object{{"error", kind}, {"message", json::fixUTF8(error.what())}};
  };
  try {
    json::Value request = parseJson(text);
    StringRef name = asString(field(request, "request"));
    auto *handler = llvm::StringSwitch<json::Value (*)(const json::Value &)>(name)
                        .Case("info", info)
                        .Case("check_chip", checkChip)
                        .Case("device", device)
                        .Case("register_ops", registerOps)
                        .Case("describe", describe)
                        .Case("region", region)
                        .Case("compile", compile)
                        .Case("parse_kernel", parseKernel)
                        .Case("launch_kernel", launchKernel)
                        .Default(nullptr);
    if (!handler)
      fail("unknown request '{0}'", name);
    return handler(request);
  } catch (const NodeError &error) {
    json::Object reply = failure(error.eagerRefuses ? "refused" : "unsupported", error);
    reply["node"] = error.node;
    return reply;
  } catch (const std::out_of_range &error) {
    return failure("index", error);
  } catch (const std::exception &error) {
    return failure("other", error);
  }
}

} // namespace
} // namespace fly

/// The reply lasts until this thread's next request.
extern "C" __attribute__((visibility("default"))) const char *flyTorchRequest(const char *request) {
  thread_local std::string reply;
  reply = fly::printJson(fly::answer(request));
  return reply.c_str();
}
