// at::vec, and the few helpers that it lacks. No other file holds intrinsics.
//
// Everything that includes this is compiled once per instruction set, in a namespace of that set's name.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstring>
#include <utility>

#include "core/backend.h"
#include "core/dtype.h"

// In a build that is not for speed, forced inlining would only double the compiler's time.
#ifndef REGIONOPS_UNTUNED
#define INLINE_LAMBDA __attribute__((always_inline))
#else
#define INLINE_LAMBDA
#endif
#define INLINE INLINE_LAMBDA inline
// Before a short loop over scalar geometry, which GCC would unroll before it could vectorise it.
#ifdef __clang__
#define KEEP_LOOP _Pragma("clang loop unroll(disable)")
#else
#define KEEP_LOOP _Pragma("GCC unroll 1") _Pragma("GCC ivdep")
#endif

namespace regionops::inline CPU_CAPABILITY {

inline constexpr Backend kBackend = Backend::REGIONOPS_BACKEND;

// The compiler's own vectors. Their comparisons stay in mask registers, which at::vec's do not.
template <class E, int64_t N>
using Native [[gnu::vector_size(sizeof(E) * N)]] = E;

#if defined(__x86_64__) && defined(CPU_CAPABILITY_DEFAULT)
#define REGIONOPS_SSE2

// Without AVX2, at::vec is an array that no x86 register holds, and up to 60 times slower. This is one SSE2
// register.
template <class T>
struct Vec {
  Native<T, 16 / sizeof(T)> lanes{};

  static constexpr int size() { return 16 / sizeof(T); }
  Vec() = default;
  Vec(T value) {  // By its bits, which may be a label.
    using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
    lanes = std::bit_cast<decltype(lanes)>(Native<Bits, size()>{} | std::bit_cast<Bits>(value));
  }
  static Vec loadu(const void* from) {
    Vec v;
    std::memcpy(&v.lanes, from, sizeof v.lanes);
    return v;
  }
  void store(void* to) const { std::memcpy(to, &lanes, sizeof lanes); }
  // The half types are converted in software, which is too long to repeat in every kernel.
  template <class S>
  [[gnu::noinline]] static Vec widened(const S* from) {
    Vec v;
    for (int lane = 0; lane < size(); ++lane) v.lanes[lane] = from[lane];
    return v;
  }
  template <class D>
  [[gnu::noinline]] static void narrow(Vec v, D* to) {
    for (int lane = 0; lane < size(); ++lane) to[lane] = v.lanes[lane];
  }
  friend Vec operator+(Vec a, Vec b) { return std::bit_cast<Vec>(a.lanes + b.lanes); }
  friend Vec operator*(Vec a, Vec b) { return std::bit_cast<Vec>(a.lanes * b.lanes); }
  friend Vec operator/(Vec a, Vec b) { return std::bit_cast<Vec>(a.lanes / b.lanes); }
  friend Vec fmadd(Vec a, Vec b, Vec c) { return a * b + c; }
};
#else
template <class T>
using Vec = at::vec::Vectorized<T>;
#endif

template <class T>
inline constexpr int64_t kLanes = Vec<T>::size();

// A label says which candidate won a lane. It travels as an integer's bits in a floating-point lane.
template <class T>
using Label = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <class T>
INLINE auto native(Vec<T> v) {
  return std::bit_cast<Native<T, kLanes<T>>>(v);
}

template <class T>
INLINE auto native_labels(Vec<T> v) {
  return std::bit_cast<Native<Label<T>, kLanes<T>>>(v);
}

template <class T>
INLINE auto lane_numbers() {
  Native<Label<T>, kLanes<T>> numbers;
  for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

// The lanes whose number is in [0, length).
template <class T>
INLINE auto lanes_within(Native<Label<T>, kLanes<T>> numbers, int64_t length) {
  using Unsigned = std::make_unsigned_t<Label<T>>;
  return std::bit_cast<Native<Unsigned, kLanes<T>>>(numbers) < Unsigned(length);
}

template <int N, class Body>
INLINE void unrolled(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      INLINE_LAMBDA { (body(std::integral_constant<int, I>{}), ...); }(std::make_integer_sequence<int, N>{});
}

// Loads and stores. Floating types convert to and from T, and integer types to and from labels.
// With a count they touch that many elements, at most a vector's, and spare lanes load as zero.

template <class T, class S>
INLINE Vec<T> load(const S* from) {
  if constexpr (std::is_same_v<S, T> || std::is_same_v<S, Label<T>>) {
    return Vec<T>::loadu(from);
#if defined(CPU_CAPABILITY_AVX512)
  } else if constexpr (std::is_same_v<S, uint8_t> && std::is_same_v<T, float>) {
    return _mm512_castsi512_ps(_mm512_cvtepu8_epi32(_mm_loadu_epi8(from)));
  } else if constexpr (std::is_same_v<S, uint8_t>) {
    return _mm512_castsi512_pd(_mm512_cvtepu8_epi64(_mm_loadu_si64(from)));
#elif defined(CPU_CAPABILITY_AVX2)
  } else if constexpr (std::is_same_v<S, uint8_t> && std::is_same_v<T, float>) {
    return _mm256_castsi256_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
  } else if constexpr (std::is_same_v<S, uint8_t>) {
    return _mm256_castsi256_pd(_mm256_cvtepu8_epi64(_mm_loadu_si32(from)));
#endif
  } else if constexpr (std::is_integral_v<S>) {
    Native<Label<T>, kLanes<T>> labels;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes<T>; ++lane) labels[lane] = static_cast<Label<T>>(from[lane]);
    return std::bit_cast<Vec<T>>(labels);
  } else {
#ifdef REGIONOPS_SSE2
    return Vec<float>::widened(from);
#else
    Vec<float> values;
    at::vec::load_to_float(from, values);
    return values;
#endif
  }
}

template <class T, class D>
INLINE void store(D* to, Vec<T> v) {
  if constexpr (std::is_same_v<D, T> || std::is_same_v<D, Label<T>>) {
    v.store(to);
#if defined(CPU_CAPABILITY_AVX512)
  } else if constexpr (std::is_same_v<D, uint8_t> && std::is_same_v<T, float>) {
    _mm_storeu_epi8(to, _mm512_cvtepi32_epi8(_mm512_castps_si512(v)));
#elif defined(CPU_CAPABILITY_AVX2)
  } else if constexpr (std::is_same_v<D, uint8_t> && std::is_same_v<T, float>) {
    const __m256i low_bytes = _mm256_shuffle_epi8(_mm256_castps_si256(v), _mm256_set1_epi32(0x0C080400));
    _mm_storeu_si64(
        to, _mm_unpacklo_epi32(_mm256_castsi256_si128(low_bytes), _mm256_extracti128_si256(low_bytes, 1)));
#endif
  } else if constexpr (std::is_integral_v<D>) {
    const auto narrow = __builtin_convertvector(native_labels(v), Native<D, kLanes<T>>);
    std::memcpy(to, &narrow, sizeof narrow);
  } else {
#ifdef REGIONOPS_SSE2
    Vec<float>::narrow(v, to);
#else
    const Vec<D> twice = at::vec::convert_from_float<D>(v, v);
    std::memcpy(static_cast<void*>(to), &twice, sizeof(D) * kLanes<T>);
#endif
  }
}

// An aligned store that goes around the caches. Other threads see it only after a fence.
inline constexpr bool kCanStream = kBackend != Backend::baseline;

template <class T, class D>
INLINE void stream(D* to, Vec<T> v) {
  std::array<D, kLanes<T>> whole;
  store(whole.data(), v);
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  if constexpr (sizeof whole == 16)
    return _mm_stream_ps(reinterpret_cast<float*>(to), std::bit_cast<__m128>(whole));
  if constexpr (sizeof whole == 32)
    return _mm256_stream_ps(reinterpret_cast<float*>(to), std::bit_cast<__m256>(whole));
#endif
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (sizeof whole == 64)
    return _mm512_stream_ps(reinterpret_cast<float*>(to), std::bit_cast<__m512>(whole));
#endif
  std::ranges::copy(whole, to);
}

// The same pointer, with the compiler knowing nothing of where it came from.
template <class S>
INLINE S* opaque(S* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Calls `move(offset, Piece{})` on two overlapping pieces that cover `bytes`, which is below Most and so
// below 16.
template <size_t Most, class Move>
INLINE void in_two_pieces(size_t bytes, Move&& move) {
  [[assume(bytes < Most)]];
  const auto both = [&](auto piece) INLINE_LAMBDA { move(0, piece), move(bytes - sizeof piece, piece); };
  if (Most > 8 && bytes >= 8) return both(uint64_t{});
  if (Most > 4 && bytes >= 4) return both(uint32_t{});
  if (Most > 2 && bytes >= 2) return both(uint16_t{});
  if (bytes == 1) move(0, uint8_t{});
}

template <size_t Bytes>
INLINE void copy_part(void* to, const void* from, size_t bytes, bool to_is_whole) {
#ifdef CPU_CAPABILITY_AVX512
  const auto mask = static_cast<__mmask64>(_bzhi_u64(~uint64_t{0}, bytes));
  if constexpr (Bytes == 8) {
    if (to_is_whole) return _mm_storeu_si64(to, _mm_maskz_loadu_epi8(mask, from));
    return _mm_mask_storeu_epi8(to, mask, _mm_loadu_si64(from));
  } else if constexpr (Bytes == 16) {
    if (to_is_whole) return _mm_storeu_epi8(to, _mm_maskz_loadu_epi8(mask, from));
    return _mm_mask_storeu_epi8(to, mask, _mm_loadu_epi8(from));
  } else if constexpr (Bytes == 32) {
    if (to_is_whole) return _mm256_storeu_epi8(to, _mm256_maskz_loadu_epi8(mask, from));
    return _mm256_mask_storeu_epi8(to, mask, _mm256_loadu_epi8(from));
  } else if constexpr (Bytes == 64) {
    if (to_is_whole) return _mm512_storeu_epi8(to, _mm512_maskz_loadu_epi8(mask, from));
    return _mm512_mask_storeu_epi8(to, mask, _mm512_loadu_epi8(from));
  }
#endif
  if constexpr (Bytes <= 16) {  // In registers, or a later load of the whole would wait for the pieces.
    if (bytes == Bytes) return static_cast<void>(std::memcpy(to, from, Bytes));
    __uint128_t bits = 0;
    if (to_is_whole) {
      in_two_pieces<Bytes>(bytes, [&](size_t offset, auto piece) INLINE_LAMBDA {
        std::memcpy(&piece, static_cast<const char*>(from) + offset, sizeof piece);
        bits |= __uint128_t{piece} << 8 * offset;
      });
      const Native<uint64_t, 2> whole{uint64_t(bits), uint64_t(bits >> 64)};
      return static_cast<void>(std::memcpy(to, &whole, Bytes));
    }
    return in_two_pieces<Bytes>(bytes, [&](size_t offset, auto piece) INLINE_LAMBDA {
      std::memcpy(static_cast<char*>(to) + offset, static_cast<const char*>(from) + offset, sizeof piece);
    });
  }
  if (to_is_whole) std::memset(to, 0, Bytes);
  std::memcpy(to, from, bytes);
}

#ifdef CPU_CAPABILITY_AVX2
// A multiple of 4 bytes. A masked store is slower, at least on AMD Zen 3.
INLINE void store_in_pieces(void* to, __m256i v, size_t bytes) {
  char* next = static_cast<char*>(to);
  if (bytes == 32) return _mm256_storeu_si256(static_cast<__m256i*>(to), v);
  __m128i rest = _mm256_castsi256_si128(v);
  if (bytes & 16)
    _mm_storeu_si128(static_cast<__m128i*>(to), rest), rest = _mm256_extracti128_si256(v, 1), next += 16;
  if (bytes & 8) _mm_storeu_si64(next, rest), rest = _mm_srli_si128(rest, 8), next += 8;
  if (bytes & 4) _mm_storeu_si32(next, rest);
}
#endif

template <class T, class S>
INLINE Vec<T> load(const S* from, int64_t count) {
#ifdef CPU_CAPABILITY_AVX2
  if constexpr (sizeof(S) == sizeof(T)) return Vec<T>::loadu(from, count);
  if constexpr (sizeof(S) == 2 && sizeof(T) == 4) {  // Masks take pairs, so the last comes by itself as well.
    if (count == 0) return Vec<T>(0);
    const __m128i lanes = _mm_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7), end = _mm_set1_epi16(int16_t(count));
    const __m128i exists = _mm_cmpgt_epi16(end, lanes);
    const __m128i pairs = _mm_maskload_epi32(reinterpret_cast<const int*>(from), exists);
    const __m128i last = _mm_and_si128(_mm_set1_epi16(std::bit_cast<int16_t>(from[count - 1])), exists);
    const auto whole = _mm_blendv_epi8(last, pairs, _mm_srai_epi32(exists, 31));
    return load<T>(std::bit_cast<std::array<S, 8>>(whole).data());
  }
#endif
  std::array<S, kLanes<T>> whole;
  copy_part<sizeof whole>(whole.data(), from, count * sizeof(S), true);
  return load<T>(whole.data());
}

template <class T, class D>
INLINE void store(D* to, Vec<T> v, int64_t count) {
#ifdef CPU_CAPABILITY_AVX2
  if constexpr (sizeof(D) == sizeof(T))
    return store_in_pieces(to, std::bit_cast<__m256i>(v), count * sizeof(D));
#endif
  std::array<D, kLanes<T>> whole;
  store(whole.data(), v);
  copy_part<sizeof whole>(to, whole.data(), count * sizeof(D), false);
}

// The same operations on a vector and on one number, rounded alike, so that one kernel body serves both.

template <class T>
INLINE Vec<T> multiply_add(Vec<T> a, Vec<T> b, Vec<T> c) {
  return fmadd(a, b, c);
}

template <std::floating_point T>
INLINE T multiply_add(T a, T b, T c) {
#ifdef FP_FAST_FMAF
  return std::fma(a, b, c);
#else
  return a * b + c;
#endif
}

template <std::floating_point T>
INLINE T native(T value) {
  return value;
}

template <std::floating_point T>
INLINE Label<T> native_labels(T value) {
  return std::bit_cast<Label<T>>(value);
}

template <class T>
INLINE T label(int64_t number) {
  return std::bit_cast<T>(static_cast<Label<T>>(number));
}

template <class V, class Mask>
INLINE V choose(Mask where, V then, V otherwise) {
  return std::bit_cast<V>(where ? native(then) : native(otherwise));
}

// Whether `value` takes over a running maximum.
template <class T>
INLINE auto beats(Vec<T> value, Vec<T> best) {
  return (native(value) > native(best)) | (native(value) != native(value));
}

template <class T>
INLINE Vec<T> larger(Vec<T> value, Vec<T> best) {
#ifdef CPU_CAPABILITY_AVX512  // Two instructions for four.
  if constexpr (std::is_same_v<T, float>) {
    constexpr int kTakeEitherNaN = 0x11;
    return _mm512_fixupimm_ps(_mm512_max_ps(value, best), value, _mm512_set1_epi32(kTakeEitherNaN), 0);
  }
#endif
#ifdef CPU_CAPABILITY_AVX2  // Three, as the comparison's mask is a NaN.
  return at::vec::clamp_min(best, value) | value.isnan();
#else
  return choose(beats(value, best), value, best);
#endif
}

// The same, keeping the label of whichever leads.
template <class T>
INLINE void offer(Vec<T> value, Vec<T> its_label, Vec<T>& best, Vec<T>& winner) {
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (std::is_same_v<T, float>) {
    const auto is_number = _mm512_cmp_ps_mask(value, value, _CMP_ORD_Q);
    winner =
        _mm512_mask_mov_ps(its_label, _mm512_mask_cmp_ps_mask(is_number, value, best, _CMP_NGT_UQ), winner);
    best = larger(value, best);
    return;
  }
#endif
  const auto leads = beats(value, best);
  winner = choose(leads, its_label, winner);
  best = choose(leads, value, best);
}

// Lane i of the result is lane Pattern::pick(i) of a followed by b.
template <class Pattern, class T, int... I>
INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b, std::integer_sequence<int, I...> /*lanes*/) {
#ifdef __clang__
  return std::bit_cast<Vec<T>>(__builtin_shufflevector(native(a), native(b), Pattern::pick(I)...));
#else
  constexpr Native<Label<T>, kLanes<T>> kPicks{Pattern::pick(I)...};
  return std::bit_cast<Vec<T>>(__builtin_shuffle(native(a), native(b), kPicks));
#endif
}

// The same by lane numbers that are labels, from one vector or two. The baseline has no such instruction.
inline constexpr bool kCanPermute = kBackend != Backend::baseline;

template <class T>
  requires kCanPermute
INLINE Vec<T> permute(Vec<T> picks, Vec<T> a) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<T, float>) {
    return _mm512_permutexvar_ps(std::bit_cast<__m512i>(picks), a);
  } else {
    return _mm512_permutexvar_pd(std::bit_cast<__m512i>(picks), a);
  }
#elif defined(CPU_CAPABILITY_AVX2)
  auto halves = native_labels(picks);
  if constexpr (std::is_same_v<T, double>) halves = halves << 1 | halves << 33 | int64_t{1} << 32;
  return std::bit_cast<Vec<T>>(
      _mm256_permutevar8x32_ps(std::bit_cast<__m256>(a), std::bit_cast<__m256i>(halves)));
#endif
}

template <class T>
  requires kCanPermute
INLINE Vec<T> permute(Vec<T> picks, Vec<T> a, Vec<T> b) {
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (std::is_same_v<T, float>) return _mm512_permutex2var_ps(a, std::bit_cast<__m512i>(picks), b);
  if constexpr (std::is_same_v<T, double>) return _mm512_permutex2var_pd(a, std::bit_cast<__m512i>(picks), b);
#endif
  return choose(native_labels(picks) < Label<T>(kLanes<T>), permute(picks, a), permute(picks, b));
}

template <class T>
using Square = std::array<Vec<T>, kLanes<T>>;

template <int First, int Step>
struct SteppedLanes {
  static constexpr int pick(int i) { return First + i * Step; }
};

// Lanes First, First + Step, ... of a followed by b.
template <int First, int Step, class T>
INLINE Vec<T> take_lanes(Vec<T> a, Vec<T> b) {
  return shuffle<SteppedLanes<First, Step>>(a, b, std::make_integer_sequence<int, kLanes<T>>{});
}

// Every third element from `Hand` on is in a lane of its own, so two blends collect them and one shuffle
// sorts them.
template <int Width, int Hand, int Source>
struct CollectThirds {
  static constexpr int pick(int i) { return (Source * Width + i) % 3 == Hand ? Width + i : i; }
};

template <int Width, int Hand>
struct SortThirds {
  static constexpr int pick(int i) { return (Hand + 3 * i) % Width; }
};

// Hand h gets elements h, h + Hands, ... of the run.
template <class T, size_t Hands>
INLINE std::array<Vec<T>, Hands> deal(const std::array<Vec<T>, Hands>& run) {
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes<T>>{};
  std::array<Vec<T>, Hands> hands;
  if constexpr (Hands == 2) {
    hands = {take_lanes<0, 2>(run[0], run[1]), take_lanes<1, 2>(run[0], run[1])};
  } else if constexpr (Hands == 3) {
    unrolled<3>([&](auto hand) INLINE_LAMBDA {
      constexpr int kHand = decltype(hand)::value;
      const Vec<T> some = shuffle<CollectThirds<kLanes<T>, kHand, 1>>(run[0], run[1], kEachLane);
      const Vec<T> all = shuffle<CollectThirds<kLanes<T>, kHand, 2>>(some, run[2], kEachLane);
      hands[hand] = shuffle<SortThirds<kLanes<T>, kHand>>(all, all, kEachLane);
    });
  } else {
    const auto [a, b] = deal(std::array{run[0], run[1]});
    const auto [c, d] = deal(std::array{run[2], run[3]});
    const auto even = deal(std::array{a, c}), odd = deal(std::array{b, d});
    hands = {even[0], odd[0], even[1], odd[1]};
  }
  return hands;
}

// Every Stride-th element. Reads Stride whole vectors.
template <class T, int Stride, class S>
  requires(Stride <= 2)
INLINE Vec<T> load_strided(const S* from) {
  if constexpr (Stride == 1) {
    return load<T>(from);
  } else {
    return take_lanes<0, 2>(load<T>(from), load<T>(from + kLanes<T>));
  }
}

template <int Width, int Half>
struct ZipLanes {
  static constexpr int pick(int i) { return Half * Width / 2 + i / 2 + i % 2 * Width; }
};

// One half of a[0], b[0], a[1], b[1], ...
template <int Half, class T>
INLINE Vec<T> zip(Vec<T> a, Vec<T> b) {
  return shuffle<ZipLanes<kLanes<T>, Half>>(a, b, std::make_integer_sequence<int, kLanes<T>>{});
}

// The two steps of a transposition, as what makes row `Row`. Each is one instruction on x86 and on Arm.
template <int Width, int Block, int Row>
struct ZipWithinBlocks {
  static constexpr int kFirst = Row / Block * Block + Row % Block / 2, kSecond = kFirst + Block / 2;
  static constexpr int pick(int i) {
    return i / Block * Block + Row % 2 * Block / 2 + i % Block / 2 + i % 2 * Width;
  }
};

template <int Width, int Block, int Row>
struct UnzipBlocks {
  static constexpr int kFirst = Row % (Width / 2) / Block * 2 * Block + Row % Block, kSecond = kFirst + Block;
  static constexpr int pick(int i) { return (i / Block * 2 + Row / (Width / 2)) * Block + i % Block; }
};

template <template <int, int, int> class Step, int Rounds, class T>
INLINE void shuffle_square(Square<T>& rows) {
  if constexpr (Rounds > 0) {
    const Square<T> before = rows;
    unrolled<kLanes<T>>([&](auto row) INLINE_LAMBDA {
      using Pattern = Step<kLanes<T>, 16 / sizeof(T), decltype(row)::value>;
      rows[row] = shuffle<Pattern>(before[Pattern::kFirst], before[Pattern::kSecond],
                                   std::make_integer_sequence<int, kLanes<T>>{});
    });
    shuffle_square<Step, Rounds - 1, T>(rows);
  }
}

template <class T>
INLINE void transpose_square(Square<T>& rows) {
  shuffle_square<ZipWithinBlocks, std::countr_zero(16 / sizeof(T)), T>(rows);
  shuffle_square<UnzipBlocks, std::countr_zero(sizeof(Vec<T>) / 16), T>(rows);
}

}  // namespace regionops::inline CPU_CAPABILITY
