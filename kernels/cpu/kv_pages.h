// The keys or the values of a paged cache, a head of one token at a time, whatever their layout and dtype.
#pragma once

#include <array>
#include <cctype>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats.h"
#include "kv_runs.h"
#include "kv_transpose.h"
#include "tensor.h"

namespace kernproof {

enum class Stored { kFloat32, kHalf, kBFloat16, kInt8, kE4M3, kE5M2, kInt4, kNvfp4 };

constexpr int kNvfp4Block = 16;

inline Stored stored_as(DType dtype, std::string_view kv_cache_dtype) {
  switch (dtype) {
    case DType::kFloat32: return Stored::kFloat32;
    case DType::kHalf: return Stored::kHalf;
    case DType::kBFloat16: return Stored::kBFloat16;
    case DType::kInt8: return Stored::kInt8;
    default: break;
  }
  std::string name(kv_cache_dtype);
  for (char& letter : name) letter = char(std::tolower(uint8_t(letter)));
  auto has = [&](const char* part) { return name.find(part) != name.npos; };
  return has("nvfp4") ? Stored::kNvfp4 : has("int4") ? Stored::kInt4 : has("e5m2") ? Stored::kE5M2 : Stored::kE4M3;
}

// One head of one token.
struct Slot {
  int64_t block, place, head;
};

// Strides in bytes.
struct SlotArray {
  char* base = nullptr;
  int64_t block = 0, place = 0, head = 0;

  char* at(Slot slot) const { return base + slot.block * block + slot.place * place + slot.head * head; }
};

struct Pages {
  Stored stored;
  int itemsize;
  int64_t size, heads, width;
  int64_t bytes;  // of one head, without its scales
  SlotArray data, own_scales;
  std::optional<Tensor> scale;

  Pages(const Tensor& cache, std::string_view kv_cache_dtype, std::string_view layout, std::optional<Tensor> scale,
        const std::optional<Tensor>& scale_cache)
      : stored(stored_as(cache.dtype, kv_cache_dtype)), itemsize(cache.itemsize), scale(scale) {
    const bool is_split = layout == "split", is_tiled = cache.rank == 5;
    const int place_axis = is_split ? 3 : 1, head_axis = is_split ? 1 : 2, last_axis = is_tiled ? 4 : is_split ? 2 : 3;
    auto step = [&](int axis) { return cache.stride(axis) * itemsize; };
    size = cache.size(place_axis), heads = cache.size(head_axis);
    data = {cache.bytes, step(0), step(place_axis), step(head_axis)};
    tiles_ = is_tiled ? cache.size(2) : 1, tile_step_ = step(2);
    run_ = cache.size(last_axis), element_step_ = run_ > 1 ? step(last_axis) : itemsize;
    if (stored == Stored::kNvfp4) {  // a page is all its data, then all its scales: 8 and 1 of every 9 bytes
      own_scales = {data.base + size * heads * (run_ / 9 * 8), data.block, data.place / 9, data.head / 9};
      data.place = own_scales.place * 8, data.head = own_scales.head * 8, run_ = run_ / 9 * 8;
    } else if (scale_cache) {
      own_scales = {scale_cache->bytes, 4 * scale_cache->stride(0), 4 * scale_cache->stride(1),
                    4 * scale_cache->stride(2)};
    }
    bytes = tiles_ * run_ * itemsize;
    width = is_packed() ? 2 * bytes : tiles_ * run_;
  }

  bool is_packed() const { return stored == Stored::kInt4 || stored == Stored::kNvfp4; }
  bool is_dense() const { return tiles_ == 1 && element_step_ == itemsize; }
  float static_scale(int64_t head) const { return scale ? scale->broadcast<float>(0, head) : 1.0f; }

  // Makes a token's heads one wide head, if they are one run both here and in the last two axes of `other`, and share
  // their scale.
  void merge_heads(const Tensor& other) {
    const bool has_head_scales = own_scales.base && stored != Stored::kNvfp4;
    const bool shares_scale = !has_head_scales && (!scale || scale->rank == 0 || scale->size(0) == 1);
    const bool is_other_dense = other.stride(other.rank - 1) == 1 && other.stride(other.rank - 2) == width;
    if (!shares_scale || !is_other_dense || !is_dense() || data.head != bytes) return;
    run_ *= heads, width *= heads, bytes *= heads, heads = 1;
  }

  // Whether a block's tokens of one head lie nearer to each other than a token's heads.
  bool is_head_major() const { return heads > 1 && data.head > data.place; }

  // Room for four bytes per element, and after it for `fetch`.
  std::vector<char> scratch() const { return std::vector<char>(4 * width + bytes); }

  // A head's bytes in one run: where they are, or copied to `scratch`.
  const char* fetch(Slot slot, char* scratch) const {
    if (is_dense()) return data.at(slot);
    move<false>(data.at(slot), scratch + 4 * width);
    return scratch + 4 * width;
  }

  // Moves one head of `count` tokens of a block, from `first` on, to or from runs that are `stride` bytes apart.
  template <bool kToCache>
  __attribute__((noinline)) void move_tokens(Slot first, int64_t count, char* runs, int64_t stride) const {
    char* const head = data.at(first);
    int64_t done = 0;
    if (tiles_ == 1 && data.place == itemsize && bytes % sizeof(I8) == 0) {
      auto transposing = itemsize == 1   ? transpose_tokens<kToCache, uint8_t>
                         : itemsize == 2 ? transpose_tokens<kToCache, uint16_t>
                                         : transpose_tokens<kToCache, uint32_t>;
      done = transposing(head, element_step_, runs, stride, count, run_);
    } else if (element_step_ == itemsize && data.place == 16 && run_ * itemsize == 16) {
      for (; done + 4 <= count; done += 4) {
        char *piece = head + 16 * done, *run = runs + done * stride;
        for (int64_t left = tiles_, step = tile_step_; left > 0; --left, piece += step, run += 16) {
          for (int i = 0; i < 4; ++i) move_bytes<kToCache, 16>(piece + 16 * i, run + i * stride);
        }
      }
    }
    for (; done < count; ++done) move<kToCache>(head + done * data.place, runs + done * stride);
  }

 private:
  int64_t tiles_, tile_step_, run_, element_step_;

  template <bool kToCache>
  __attribute__((noinline)) void move(char* head, char* dense) const {
    auto pieces = [&]<int kBytes>(char* first, int64_t count, int64_t step) {
      char* packed = dense;
      for (int64_t i = 0; i < count; ++i, packed += kBytes, first += step) move_bytes<kToCache, kBytes>(first, packed);
      dense = packed;
    };
    if (element_step_ == itemsize) return pieces.template operator()<16>(head, tiles_, tile_step_);
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      char* first = head + tile * tile_step_;
      if (itemsize == 1) pieces.template operator()<1>(first, run_, element_step_);
      if (itemsize == 2) pieces.template operator()<2>(first, run_, element_step_);
      if (itemsize == 4) pieces.template operator()<4>(first, run_, element_step_);
    }
  }
};

// One head, dequantized from its bytes in one run. `scratch` is that of `pages`.
template <class To>
void decode_head(const Pages& pages, Slot slot, const char* from, To* to, char* scratch, Flow flow = {}) {
  const int64_t width = pages.width;
  switch (pages.stored) {
    case Stored::kFloat32: return cast_run(reinterpret_cast<const float*>(from), to, width, flow);
    case Stored::kHalf: return cast_run(reinterpret_cast<const Half*>(from), to, width, flow);
    case Stored::kBFloat16: return cast_run(reinterpret_cast<const BFloat16*>(from), to, width, flow);
    default: break;
  }
  const int8_t* codes = reinterpret_cast<const int8_t*>(from);
  if (pages.is_packed()) {
    int8_t* __restrict unpacked = reinterpret_cast<int8_t*>(scratch);
    for (int64_t i = 0; i < width / 2; ++i) {
      unpacked[2 * i] = int8_t(codes[i] << 4) >> 4, unpacked[2 * i + 1] = codes[i] >> 4;
    }
    codes = unpacked;
  }
  if (pages.stored == Stored::kNvfp4) {
    static const auto kScales = [] {
      std::array<float, 256> scales;
      for (int code = 0; code < 256; code += kLanes) store(&scales[code], E4M3::decode(kLaneNumbers + code));
      return scales;
    }();
    const char* block_scales = pages.own_scales.at(slot);
    const float global_scale = pages.static_scale(slot.head);
    for (int64_t start = 0; start < width; start += kNvfp4Block) {
      const float scale = kScales[uint8_t(*block_scales++)];
      convert_run(codes + start, to + start, kNvfp4Block,
                  [&](I32 code) KERNPROOF_INLINE_LAMBDA { return E2M1::decode(code) * scale * global_scale; });
    }
    return;
  }
  const float scale =
      pages.own_scales.base ? read_unaligned<float>(pages.own_scales.at(slot)) : pages.static_scale(slot.head);
  if (pages.stored == Stored::kInt8 || pages.stored == Stored::kInt4) {
    return convert_run(
        codes, to, width, [&](I32 code) KERNPROOF_INLINE_LAMBDA { return to_floats(code) * scale; }, flow);
  }
  const bool is_e5m2 = pages.stored == Stored::kE5M2;
  auto scaled = [=, unit = is_e5m2 ? 1.0f : kE4M3OverHalf](F32 x) KERNPROOF_INLINE_LAMBDA { return x * unit * scale; };
  int64_t i = 0;
  for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
    F32 first, second;
    widen_halves(load_fp8_as_half(codes + i, is_e5m2), first, second);
    store_two(to + i, scaled(first), scaled(second), flow);
  }
  Half* halves = reinterpret_cast<Half*>(scratch);
  fp8_to_half(codes + i, halves, width - i, is_e5m2);
  convert_run(halves, to + i, width - i, scaled);
}

template <class To>
void read_head(const Pages& pages, Slot slot, To* to, char* scratch) {
  decode_head(pages, slot, pages.fetch(slot, scratch), to, scratch);
}

}  // namespace kernproof
