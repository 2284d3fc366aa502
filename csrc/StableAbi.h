// The part of LibTorch's stable C ABI that we use, as of 2.11. It is declared here and bound at run
// time, so that building needs no torch and one binary serves its CPU, CUDA and ROCm builds.
// tests/test_abi.py checks it against torch's own headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fly::abi {

/// Each is an opaque pointer, and a status of 0 is success.
using Handle = void *;
using Status = int32_t;
/// An integer or a handle, as the dispatcher passes it.
using StackValue = uint64_t;
using BoxedKernel = void(StackValue *stack, uint64_t argumentCount, uint64_t resultCount);
using RangeBody = void(int64_t begin, int64_t end, void *context);

constexpr uint64_t kVersion = uint64_t(2) << 56 | uint64_t(11) << 48;

// X(name, result, parameters...)
#define FLY_STABLE_ABI(X)                                                                          \
  X(aoti_torch_library_init_fragment, Status, const char *, const char *, uint32_t, Handle *)      \
  X(aoti_torch_library_init_impl, Status, const char *, const char *, const char *, uint32_t,      \
    Handle *)                                                                                      \
  X(aoti_torch_library_def, Status, Handle, const char *)                                          \
  X(torch_library_impl, Status, Handle, const char *, BoxedKernel *, uint64_t)                     \
  X(aoti_torch_device_type_cpu, int32_t)                                                           \
  X(aoti_torch_device_type_cuda, int32_t)                                                          \
  X(aoti_torch_get_data_ptr, Status, Handle, void **)                                              \
  X(torch_get_const_data_ptr, Status, Handle, const void **)                                       \
  X(aoti_torch_get_dim, Status, Handle, int64_t *)                                                 \
  X(aoti_torch_get_sizes, Status, Handle, int64_t **)                                              \
  X(aoti_torch_get_strides, Status, Handle, int64_t **)                                            \
  X(aoti_torch_get_dtype, Status, Handle, int32_t *)                                               \
  X(aoti_torch_get_device_type, Status, Handle, int32_t *)                                         \
  X(aoti_torch_get_device_index, Status, Handle, int32_t *)                                        \
  X(aoti_torch_empty_strided, Status, int64_t, const int64_t *, const int64_t *, int32_t, int32_t, \
    int32_t, Handle *)                                                                             \
  X(aoti_torch__reinterpret_tensor, Status, Handle, int64_t, const int64_t *, const int64_t *,     \
    int64_t, Handle *)                                                                             \
  X(aoti_torch_delete_tensor_object, Status, Handle)                                               \
  X(torch_string_length, Status, Handle, size_t *)                                                 \
  X(torch_string_c_str, Status, Handle, const char **)                                             \
  X(torch_delete_string, Status, Handle)                                                           \
  X(torch_new_list_reserve_size, Status, size_t, Handle *)                                         \
  X(torch_list_size, Status, Handle, size_t *)                                                     \
  X(torch_list_get_item, Status, Handle, size_t, StackValue *)                                     \
  X(torch_list_push_back, Status, Handle, StackValue)                                              \
  X(torch_delete_list, Status, Handle)                                                             \
  X(aoti_torch_cpu_mm_out, Status, Handle, Handle, Handle)                                         \
  X(aoti_torch_cpu_bmm_out, Status, Handle, Handle, Handle)                                        \
  X(aoti_torch_cpu_addmm_out, Status, Handle, Handle, Handle, Handle, double, double)              \
  X(torch_parallel_for, Status, int64_t, int64_t, int64_t, RangeBody *, void *)

struct Functions {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define FLY_DECLARE(name, Result, ...) Result (*name)(__VA_ARGS__) = nullptr;
  FLY_STABLE_ABI(FLY_DECLARE) // NOLINT(bugprone-reserved-identifier): the names are torch's
#undef FLY_DECLARE
};

} // namespace fly::abi
