#include "Runtime/Compiler.h"

#include "Runtime/Library.h"

namespace fly::runtime {
namespace {

auto &compilers = lasting<OnceMap<std::string, Compiler *>>();

} // namespace

Compiler &Compiler::get() {
  constexpr const char *kLibrary = "libfly_compiler.so";
  return *compilers.get(kLibrary, [] {
    decltype(flyCompiler) *open = nullptr;
    Library::openOwn(kLibrary).bind(open, "flyCompiler");
    return open();
  });
}

} // namespace fly::runtime
