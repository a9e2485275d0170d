// Python's integer division, for sizes and assumptions. A zero divisor gives 0, and so a failed check and no crash.
#pragma once

#include <algorithm>
#include <cstdint>

namespace kbuild {

inline int64_t floor_mod(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : (a % b + b) % b; }
inline int64_t floor_div(int64_t a, int64_t b) { return b == 0 ? 0 : (a - floor_mod(a, b)) / b; }

// A launcher takes the arguments, the outputs and then the symbols, and returns why it failed or nullptr.
union Value {
  void* pointer;
  int64_t integer;
  double real;

  Value(void* value) : pointer(value) {}
  Value(int64_t value) : integer(value) {}
  Value(double value) : real(value) {}
};
using Launcher = const char*(const Value* values, void* stream);

}  // namespace kbuild
