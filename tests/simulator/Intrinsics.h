#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace fly::simulator {

/// A model gets the bits of an intrinsic's arguments, each padded to whole words and laid end to
/// end, and leaves the bits of its result.
using Model = std::function<void(const uint32_t *arguments, uint32_t *result)>;

/// Null if the intrinsic has no model.
Model findModel(std::string_view name);

} // namespace fly::simulator
