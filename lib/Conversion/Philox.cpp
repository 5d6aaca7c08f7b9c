//===- Philox.cpp - Counter-based random numbers --------------------------===//
//
// Philox4x32-10 of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"
// (SC 2011). A GPU keeps each word in an i32. The host keeps it in the low half
// of an i64, whose high half may hold anything until the end: that is the form
// in which x86 multiplies, so a round needs no shuffles.
//
//===----------------------------------------------------------------------===//

#include "BodyEmitter.h"
#include "Constants.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

std::array<Value, 4> tide::emitPhilox(ImplicitLocOpBuilder &b, Value seed, Value sequence,
                                      Value counter, bool hasNarrowWords) {
  auto constant = [&](int64_t value) -> Value {
    TypedAttr scalar = b.getI64IntegerAttr(value);
    auto vector = dyn_cast<VectorType>(counter.getType());
    return arith::ConstantOp::create(b, vector ? DenseElementsAttr::get(vector, scalar) : scalar);
  };
  auto low = [&](Value wide) -> Value {
    return hasNarrowWords ? b.createOrFold<arith::TruncIOp>(b.getI32Type(), wide) : wide;
  };
  auto high = [&](Value wide) { return low(arith::ShRUIOp::create(b, wide, constant(32))); };
  auto extend = [&](Value word) -> Value {
    if (hasNarrowWords)
      return arith::ExtUIOp::create(b, b.getI64Type(), word);
    return arith::AndIOp::create(b, word, constant(0xFFFFFFFF));
  };
  auto mix = [&](Value product, Value word, Value key) -> Value {
    return arith::XOrIOp::create(b, high(product), arith::XOrIOp::create(b, word, key));
  };
  std::array<Value, 4> words = {low(counter), high(counter), low(sequence), low(constant(0))};
  std::array<Value, 2> key = {low(seed), high(seed)};
  for (int round = 0; round < 10; ++round) {
    Value first = arith::MulIOp::create(b, extend(words[0]), constant(0xD2511F53));
    Value second = arith::MulIOp::create(b, extend(words[2]), constant(0xCD9E8D57));
    words = {mix(second, words[1], key[0]), low(second), mix(first, words[3], key[1]), low(first)};
    key = {arith::AddIOp::create(b, key[0], low(constant(0x9E3779B9))),
           arith::AddIOp::create(b, key[1], low(constant(0xBB67AE85)))};
  }
  return {extend(words[0]), extend(words[1]), extend(words[2]), extend(words[3])};
}

IntegerType tide::getRandomBitsType(const Nest::Node &node) {
  return IntegerType::get(node.type.getContext(), node.isCoarse ? 16 : 32);
}

int64_t tide::getRandomGroupSize(const Nest::Node &node) { return node.isCoarse ? 8 : 4; }

static Value splatLike(ImplicitLocOpBuilder &b, Value like, uint64_t number) {
  return Constants{b, like}.integer(
      APInt(getElementTypeOrSelf(like).getIntOrFloatBitWidth(), number));
}

std::array<Value, 4> BodyEmitter::drawWords(const Nest::Node &node, Value position) {
  auto vector = dyn_cast<VectorType>(position.getType());
  int64_t lanes = vector ? vector.getNumElements() : 1;
  Value counter = arith::ShRUIOp::create(
      b, position, splatLike(b, position, llvm::Log2_64(getRandomGroupSize(node))));
  return emitPhilox(b, widen(arguments.seed, lanes), widen(arguments.sequences[node.id], lanes),
                    counter, arguments.isOnGpu);
}

Value BodyEmitter::toUniform(const Nest::Node &node, Value bits) {
  Constants constants{b, bits};
  Value whole = node.isCoarse
                    ? Value(arith::ExtUIOp::create(b, constants.like(b.getI32Type()), bits))
                    : arith::ShRUIOp::create(b, bits, splatLike(b, bits, 8));
  Value scale = constants.get(b.getF32FloatAttr(node.isCoarse ? 0x1p-16F : 0x1p-24F));
  return arith::MulFOp::create(b, arith::SIToFPOp::create(b, scale.getType(), whole), scale);
}

SmallVector<Value> BodyEmitter::emitRandomGroup(const Nest::Node &node, const Point &point) {
  unsigned width = getRandomBitsType(node).getWidth();
  SmallVector<Value> numbers;
  for (Value word : drawWords(node, evaluateWide(node.at, point, 1))) {
    numbers.push_back(toUniform(node, resize(word, width)));
    if (node.isCoarse)
      numbers.push_back(toUniform(
          node, resize(arith::ShRUIOp::create(b, word, splatLike(b, word, width)), width)));
  }
  return numbers;
}

/// Each lane picks its own bits from its own Philox.
static Value pickBits(ImplicitLocOpBuilder &b, const Nest::Node &node, Value position,
                      const std::array<Value, 4> &words) {
  auto choose = [&](uint64_t bit, Value clear, Value set) -> Value {
    Value masked = arith::AndIOp::create(b, position, splatLike(b, position, bit));
    Value zero = splatLike(b, position, 0);
    return arith::SelectOp::create(
        b, arith::CmpIOp::create(b, arith::CmpIPredicate::eq, masked, zero), clear, set);
  };
  uint64_t perWord = node.isCoarse ? 2 : 1;
  Value even = choose(perWord, words[0], words[1]), odd = choose(perWord, words[2], words[3]);
  Value word = choose(2 * perWord, even, odd);
  if (node.isCoarse)
    word = choose(1, word, arith::ShRUIOp::create(b, word, splatLike(b, word, 16)));
  return arith::TruncIOp::create(b, Constants{b, word}.like(getRandomBitsType(node)), word);
}

Value BodyEmitter::emitRandom(const Nest::Node &node, const Point &point, int64_t lanes) {
  // When the lanes are whole groups, each group costs one Philox.
  int64_t group = getRandomGroupSize(node);
  auto isAligned = [&](const Size &size) { return size.divideExactly(group).has_value(); };
  if (lanes < 2 * group || node.at.coefficients.back() != 1 || !isAligned(node.at.offset) ||
      !llvm::all_of(ArrayRef(node.at.coefficients).drop_back(), isAligned)) {
    Value position = evaluateWide(node.at, point, lanes);
    return toUniform(node, pickBits(b, node, position, drawWords(node, position)));
  }
  Linear at = node.at;
  at.coefficients.back() = group;
  Point origin = point;
  origin.indices.back() =
      arith::ShRUIOp::create(b, point.indices.back(), constant(llvm::Log2_64(group)));
  std::array<Value, 4> words = drawWords(node, evaluateWide(at, origin, lanes / group));
  auto pack = [&](Value low, Value high) -> Value {
    return arith::OrIOp::create(b, low, arith::ShLIOp::create(b, high, splatLike(b, high, 32)));
  };
  Value pairs = vector::InterleaveOp::create(b, pack(words[0], words[1]), pack(words[2], words[3]));
  return toUniform(node,
                   vector::BitCastOp::create(b, withLanes(getRandomBitsType(node), lanes), pairs));
}
