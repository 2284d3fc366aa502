// Intel's tile registers, with the faults that its manual gives for each instruction.
#include "Amx.h"

#include "Elements.h"
#include "Threads.h"

#include <array>
#include <cstring>
#include <map>
#include <utility>

namespace fly::simulator {
namespace {

constexpr uint32_t kMostRows = 16, kMostBytes = 64;

struct Tile {
  uint32_t rows, bytes;
  uint32_t words[kMostRows][kMostBytes / 4];
};
thread_local std::array<Tile, 8> tiles;

Tile &tileOf(uint32_t argument) {
  Tile &tile = tiles.at(argument & 0xFF);
  if (tile.rows == 0 || tile.bytes % 4 != 0)
    fault("a tile is used that has not been set up");
  return tile;
}

template <typename T>
T argumentAt(const uint32_t *words) {
  T value;
  std::memcpy(static_cast<void *>(&value), words, sizeof(T));
  return value;
}

void releaseTiles(const uint32_t *, uint32_t *) { tiles = {}; }

void configure(const uint32_t *in, uint32_t *) {
  auto settings = *argumentAt<const std::array<uint8_t, 64> *>(in);
  bool isValid = std::exchange(settings[0], 0) == 1;
  for (size_t each = 0; each < tiles.size(); ++each) {
    Tile &tile = tiles[each] = {
        std::exchange(settings[48 + each], 0), std::exchange(settings[16 + 2 * each], 0), {}};
    isValid &=
        tile.rows <= kMostRows && tile.bytes <= kMostBytes && (tile.rows == 0) == (tile.bytes == 0);
  }
  if (!isValid || settings != decltype(settings)())
    fault("the tiles' settings are not valid");
}

void zero(const uint32_t *in, uint32_t *) {
  std::memset(tileOf(in[0]).words, 0, sizeof(Tile::words));
}

template <bool Stores>
void move(const uint32_t *in, uint32_t *) {
  Tile &tile = tileOf(in[0]);
  for (uint32_t row = 0; row < tile.rows; ++row) {
    void *memory = argumentAt<char *>(in + 1) + row * argumentAt<int64_t>(in + 3);
    std::memcpy(Stores ? memory : tile.words[row], Stores ? tile.words[row] : memory, tile.bytes);
  }
}

Model multiplyTiles(std::string_view ofA, std::string_view ofB) {
  return
      [&left = Element::named(ofA), &right = Element::named(ofB)](const uint32_t *in, uint32_t *) {
        Tile &c = tileOf(in[0]), &a = tileOf(in[1]), &b = tileOf(in[2]);
        if (&c == &a || &c == &b || &a == &b || c.rows != a.rows || c.bytes != b.bytes ||
            a.bytes != 4 * b.rows)
          fault("the tiles of a product do not fit each other");
        for (uint32_t i = 0; i < c.rows; ++i) {
          for (uint32_t j = 0; j < c.bytes / 4; ++j) {
            Sum sum(left, c.words[i][j]);
            for (uint32_t k = 0; k < a.bytes; ++k)
              sum.add(left.at(a.words[i], k) * right.at(&b.words[k / 4][j], k % 4));
            c.words[i][j] = sum.bits;
          }
        }
      };
}

} // namespace

Model findAmxModel(std::string_view name) {
  static const std::map<std::string_view, Model> kModels = {
      {"llvm.x86.ldtilecfg", configure},
      {"llvm.x86.tilerelease", releaseTiles},
      {"llvm.x86.tilezero", zero},
      {"llvm.x86.tileloadd64", move<false>},
      {"llvm.x86.tilestored64", move<true>},
      {"llvm.x86.tdpbssd", multiplyTiles("s8", "s8")},
      {"llvm.x86.tdpbsud", multiplyTiles("s8", "u8")},
      {"llvm.x86.tdpbusd", multiplyTiles("u8", "s8")},
      {"llvm.x86.tdpbuud", multiplyTiles("u8", "u8")},
  };
  auto found = kModels.find(name);
  return found == kModels.end() ? nullptr : found->second;
}

} // namespace fly::simulator
