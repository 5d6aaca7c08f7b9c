//===- Philox.cpp - Counter-based random numbers --------------------------===//
//
// Philox4x32-10 of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"
// (SC 2011). Each word stays in the low half of an i64, whose high half may
// hold anything until the end. That is the form in which x86 multiplies, so a
// round needs no shuffles.
//
//===----------------------------------------------------------------------===//

#include "BodyEmitter.h"

using namespace mlir;
using namespace lowtide;

std::array<Value, 4> tide::emitPhilox(ImplicitLocOpBuilder &b, Value seed, Value stream,
                                      Value counter) {
  auto constant = [&](int64_t value) -> Value {
    TypedAttr scalar = b.getI64IntegerAttr(value);
    auto vector = dyn_cast<VectorType>(counter.getType());
    return arith::ConstantOp::create(b, vector ? DenseElementsAttr::get(vector, scalar) : scalar);
  };
  auto low = [&](Value word) -> Value {
    return arith::AndIOp::create(b, word, constant(0xFFFFFFFF));
  };
  auto high = [&](Value word) -> Value { return arith::ShRUIOp::create(b, word, constant(32)); };
  auto mix = [&](Value product, Value word, Value key) -> Value {
    return arith::XOrIOp::create(b, high(product), arith::XOrIOp::create(b, word, key));
  };
  std::array<Value, 4> words = {counter, high(counter), stream, constant(0)};
  std::array<Value, 2> key = {seed, high(seed)};
  for (int round = 0; round < 10; ++round) {
    Value first = arith::MulIOp::create(b, low(words[0]), constant(0xD2511F53));
    Value second = arith::MulIOp::create(b, low(words[2]), constant(0xCD9E8D57));
    words = {mix(second, words[1], key[0]), second, mix(first, words[3], key[1]), first};
    key = {arith::AddIOp::create(b, key[0], constant(0x9E3779B9)),
           arith::AddIOp::create(b, key[1], constant(0xBB67AE85))};
  }
  return {low(words[0]), low(words[1]), low(words[2]), low(words[3])};
}
