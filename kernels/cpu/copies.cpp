// load_shard and scatter_embeddings.
#include "export.h"
#include "pairs.h"
#include "parallel.h"

namespace kernproof {
namespace {

// Copies `count` elements, whose steps are given in elements.
using CopyRun = void (*)(const char* from, int64_t from_step, char* to, int64_t to_step, int64_t count);

template <class Bits>
void move_run(const char* from, int64_t from_step, char* to, int64_t to_step, int64_t count) {
  if (from_step == 1 && to_step == 1) {
    std::memcpy(to, from, count * sizeof(Bits));
    return;
  }
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; ++i) {
    write_unaligned(to + i * to_step * sizeof(Bits), read_unaligned<Bits>(from + i * from_step * sizeof(Bits)));
  }
}

template <class From, class To>
void cast_run(const char* from, int64_t from_step, char* to, int64_t to_step, int64_t count) {
  const From* source = reinterpret_cast<const From*>(from);
  To* target = reinterpret_cast<To*>(to);
  int64_t done = 0;
  if (from_step == 1 && to_step == 1) {
#pragma GCC unroll 2
    for (; done + 2 * kLanes <= count; done += 2 * kLanes) {
      store_two(target + done, load(source + done), load(source + done + kLanes));
    }
  }
  for (; done < count; done += kLanes) {
    const int64_t lanes = std::min<int64_t>(kLanes, count - done);
    From read[kLanes] = {};
    To written[kLanes];
    for (int64_t i = 0; i < lanes; ++i) read[i] = source[(done + i) * from_step];
    store(written, load(read));
    for (int64_t i = 0; i < lanes; ++i) target[(done + i) * to_step] = written[i];
  }
}

CopyRun copy_run_for(const Tensor& from, const Tensor& to) {
  if (from.dtype == to.dtype) {
    return to.itemsize == 1 ? move_run<uint8_t> : to.itemsize == 2 ? move_run<uint16_t> : move_run<uint32_t>;
  }
  CopyRun run = nullptr;
  with_float_type(from.dtype, [&]<class From>() {
    with_float_type(to.dtype, [&]<class To>() {
      if constexpr (!std::is_same_v<From, To>) run = cast_run<From, To>;
    });
  });
  return run;
}

// A matrix from some row and column on.
struct Window {
  char* first;
  int64_t row_step, column_step, itemsize;

  Window(const Tensor& of, int axis = 0, int64_t start = 0)
      : first(of.bytes + start * of.stride(axis) * of.itemsize),
        row_step(of.stride(0)),
        column_step(of.stride(1)),
        itemsize(of.itemsize) {}

  char* at(int64_t row, int64_t column) const { return first + (row * row_step + column * column_step) * itemsize; }
  void transpose() { std::swap(row_step, column_step); }
  bool is_dense(int64_t columns) const { return column_step == 1 && row_step == columns; }
};

// A target this large leaves the cache anyway, and a streaming store need not read its line first.
constexpr int64_t kStreamingBytes = 16 << 20;

void stream_run(CopyRun run, const char* from, int64_t from_size, char* to, int64_t to_size, int64_t count) {
  alignas(64) char staged[512];
  const int64_t step = sizeof staged / to_size;
  int64_t done = std::min<int64_t>(count, -reinterpret_cast<uintptr_t>(to) % 64 / to_size);
  run(from, 1, to, 1, done);
  for (; done + step <= count; done += step) {
    run(from + done * from_size, 1, staged, 1, step);
    for (size_t at = 0; at < sizeof staged; at += sizeof(I8)) {
      stream(to + done * to_size + at, read_unaligned<I8>(staged + at));
    }
  }
  run(from + done * from_size, 1, to + done * to_size, 1, count - done);
}

// A transposed source goes through a tile, so that both sides are visited along their cache lines.
void copy_transposed(const Window& from, const Window& to, int64_t rows, int64_t columns, CopyRun run, CopyRun move) {
  constexpr int64_t kTile = 64;
  const int64_t across = ceil_div(columns, kTile), line = kTile * to.itemsize;
  parallel_for(ceil_div(rows, kTile) * across, kTile * kTile, [&](int64_t begin, int64_t end) {
    alignas(64) char tile[kTile * kTile * sizeof(float)];
    for (int64_t index = begin; index < end; ++index) {
      const int64_t top = index / across * kTile, left = index % across * kTile;
      const int64_t height = std::min(kTile, rows - top), width = std::min(kTile, columns - left);
      for (int64_t i = 0; i < width; ++i) run(from.at(top, left + i), from.row_step, tile + i * line, 1, height);
      for (int64_t i = 0; i < height; ++i)
        move(tile + i * to.itemsize, kTile, to.at(top + i, left), to.column_step, width);
    }
  });
}

void load_shard(Tensor param, Tensor weight, int64_t dim, int64_t start, int64_t offset,
                std::optional<int64_t> length) {
  int64_t rows = param.size(0), columns = param.size(1);
  (dim ? columns : rows) = length.value_or(weight.size(dim) - start);
  if (rows == 0 || columns == 0) return;
  Window from(weight, dim, start), to(param, dim, offset);
  if (columns == 1 || (rows > 1 && to.row_step < to.column_step)) {
    std::swap(rows, columns);
    from.transpose();
    to.transpose();
  }
  const CopyRun run = copy_run_for(weight, param);
  const auto copy = [&](int64_t row, int64_t column, int64_t count) {
    const bool whole_elements = reinterpret_cast<uintptr_t>(to.first) % to.itemsize == 0;
    if (count * to.itemsize >= kStreamingBytes / 16 && rows * columns * to.itemsize >= kStreamingBytes &&
        from.column_step == 1 && to.column_step == 1 && whole_elements) {
      return stream_run(run, from.at(row, column), from.itemsize, to.at(row, column), to.itemsize, count);
    }
    run(from.at(row, column), from.column_step, to.at(row, column), to.column_step, count);
  };

  if (rows == 1 || (from.is_dense(columns) && to.is_dense(columns))) {
    parallel_for(rows * columns, 1, [&](int64_t begin, int64_t end) { copy(0, begin, end - begin); });
  } else if (from.row_step < from.column_step) {
    copy_transposed(from, to, rows, columns, run, copy_run_for(param, param));
  } else {
    parallel_for(rows, columns, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) copy(row, 0, columns);
    });
  }
}

void scatter_embeddings(Tensor inputs_embeds, Tensor embeddings, Tensor mask) {
  const int64_t tokens = mask.size(0), width = embeddings.size(1);
  if (width == 0) return;
  const Window from(embeddings), to(inputs_embeds);
  const CopyRun run = copy_run_for(embeddings, inputs_embeds);
  const bool dense = from.is_dense(width) && to.is_dense(width);
  // Threads share the embeddings, not the tokens, since an image's placeholders lie side by side.
  parallel_for(embeddings.size(0), width, [&](int64_t begin, int64_t end) {
    const auto is_placeholder = [&](int64_t token) { return token < tokens && *mask.at<uint8_t>(token); };
    for (int64_t token = 0, row = 0; token < tokens && row < end; ++token) {
      if (!is_placeholder(token)) continue;
      int64_t count = 1;
      if (row >= begin) {
        while (dense && row + count < end && is_placeholder(token + count)) ++count;
        run(from.at(row, 0), from.column_step, to.at(token, 0), to.column_step, count * width);
      }
      row += count;
      token += count - 1;
    }
  });
}

}  // namespace

KERNPROOF_EXPORT(load_shard)
KERNPROOF_EXPORT(scatter_embeddings)

}  // namespace kernproof
