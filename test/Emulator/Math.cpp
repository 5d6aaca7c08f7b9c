//===- Math.cpp - The instructions that libdevice is written in -----------===//
//
// They follow the PTX ISA. The approximate ones are exact here, so the last
// bits of a transcendental function may differ from a GPU's.
//
//===----------------------------------------------------------------------===//

#include <bit>
#include <cfenv>
#include <cmath>
#include <cstdint>

static float flush(float x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x;
}

static float fmaRounded(float a, float b, float c, int mode) {
  std::fesetround(mode);
  volatile float first = a;
  volatile float result = std::fma(first, b, c);
  std::fesetround(FE_TONEAREST);
  return result;
}

#define INSTRUCTION(function, name, parameters, value)                                             \
  extern "C" float function parameters __asm__("emulate." name);                                   \
  extern "C" float function parameters { return value; }

INSTRUCTION(addToZero, "add.rz.f", (float a, float b), fmaRounded(a, 1, b, FE_TOWARDZERO))
INSTRUCTION(fmaDown, "fma.rm.f", (float a, float b, float c), fmaRounded(a, b, c, FE_DOWNWARD))
INSTRUCTION(fmaNearest, "fma.rn.f", (float a, float b, float c), std::fma(a, b, c))
INSTRUCTION(powerOfTwo, "ex2.approx.f32", (float x), std::exp2(x))
INSTRUCTION(powerOfTwoFlushed, "ex2.approx.ftz.f32", (float x), flush(std::exp2(flush(x))))
INSTRUCTION(reciprocalFlushed, "rcp.approx.ftz.f32", (float x), flush(1 / flush(x)))
INSTRUCTION(reciprocalRoot, "rsqrt.approx.f", (float x), 1 / std::sqrt(x))
INSTRUCTION(magnitude, "fabs.f32", (float x), std::fabs(x))
INSTRUCTION(roundToEven, "round.f", (float x), std::nearbyint(x))
INSTRUCTION(saturate, "saturate.f", (float x), x > 0 ? std::fmin(x, 1.0F) : 0.0F)

// The host's back end calls this for bf16, and older runtimes lack it. The result is the low half
// of a floating-point register.
extern "C" float toBfloat16(float x) __asm__("__truncsfbf2");
extern "C" float toBfloat16(float x) {
  auto bits = std::bit_cast<uint32_t>(x);
  return std::bit_cast<float>(std::isnan(x) ? 0x7FFFU : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}
