#include "cpu/streaming.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

constexpr int64_t kLine = 64;

int64_t skew_of(const void* address) { return reinterpret_cast<intptr_t>(address) % kLine; }

}  // namespace

void stream_bytes(void* to, const void* from, int64_t bytes) {
  char* const target = static_cast<char*>(to);
  const char* const source = static_cast<const char*>(from);
  const auto [head, tail] = whole_lines(target, bytes);
  if (head > 0) std::memcpy(target, source, head);
  for (int64_t at = head; at < tail; at += sizeof(Vec<float>))
    stream(reinterpret_cast<float*>(target + at), Vec<float>::loadu(source + at));
  if (tail < bytes) std::memcpy(target + tail, source + tail, bytes - tail);
}

void zero_for_good(const Image& result, const Patch& patch) {
  static constexpr std::array<char, 4096> kZeros{};
  if (!Streamer::pays_for(result, patch.channels.size(), patch.pixels.size()))
    return fill_patch(result, patch, 0);
  for_each_piece(result, patch, [](char* start, int64_t bytes) {
    for (int64_t at = 0, count = 0; at < bytes; at += count) {
      count = lesser(bytes - at, std::ssize(kZeros) - skew_of(start + at));
      stream_bytes(start + at, kZeros.data(), count);
    }
  });
}

bool Streamer::pays_for(const Image& result, int64_t channels, int64_t pixels) {
  const int64_t size = size_of(result.dtype),
                pitch = result.channels_last ? result.channels : result.pixels();
  const int64_t columns = result.channels_last ? channels : pixels,
                run = columns == pitch ? channels * pixels : columns;
  const bool aligned = (skew_of(result.data) | pitch * size % kLine | run * size % kLine) == 0;
  return pays_for(result.numel() * size) && (aligned || run * size >= 8 * kLine);
}

Matrix Streamer::open(Matrix target, int64_t rows, int64_t columns) {
  const int64_t size = size_of(target.dtype);
  const bool one_run = columns == target.pitch;
  target_ = target.as<char>(), pitch_ = target.pitch * size;
  rows_ = one_run ? 1 : rows, bytes_ = (one_run ? rows : 1) * columns * size;
  // Lines that are shared with a neighbour go through the caches.
  for (int64_t row = 0; row < rows_; ++row) {
    for (const char* edge : {target_ + row * pitch_, target_ + row * pitch_ + bytes_}) {
      if (skew_of(edge) != 0) __builtin_prefetch(edge);
    }
  }
  char* staged = memory_.get(rows_ * bytes_);
  staged_ = staged;
  return {{staged, target.dtype}, columns};
}

void Streamer::send() const {
  for (int64_t row = 0; row < rows_; ++row)
    stream_bytes(target_ + row * pitch_, staged_ + row * bytes_, bytes_);
}

}  // namespace regionops::inline CPU_CAPABILITY
