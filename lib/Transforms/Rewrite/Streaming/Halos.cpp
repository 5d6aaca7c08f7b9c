//===- Halos.cpp - The rows around a tile that a sliding region makes too -===//

#include "Halos.h"

#include <numeric>

using namespace mlir;
using namespace lowtide;
using namespace lowtide::tide;

int64_t tide::getStep(const Access &access) {
  return access.rows * access.layout.strides[access.dim].getConstant();
}

const Access *tide::findWrite(const Cuts &cuts, const Access &read) {
  const auto *maker = cuts.find(read.storage.getDefiningOp());
  if (maker == cuts.end() || read.slidesIn == 0)
    return nullptr;
  auto write = llvm::find_if(maker->second.writes, [&](const Access &each) {
    return each.storage == read.storage && each.slidesIn == read.slidesIn;
  });
  return write == maker->second.writes.end() ? nullptr : &*write;
}

static int64_t countUnits(const Cut &cut, const Strip &strip) {
  return llvm::divideCeilSigned(cut.extent.getConstant(), strip.steps);
}

/// Gives each op the fewest steps for a unit with which all move through their storages alike.
static LogicalResult findSteps(const Cuts &cuts, DenseMap<Operation *, Strip> &strips) {
  DenseMap<Value, SmallVector<std::pair<Operation *, const Access *>>> users;
  for (const auto &[op, cut] : cuts)
    for (const Access &access : llvm::concat<const Access>(cut.reads, cut.writes))
      if (access.slidesIn != 0)
        users[access.storage].emplace_back(op, &access);
  SmallVector<std::pair<SmallVector<Operation *>, int64_t>> groups; // Each with its units.
  for (Operation *root : cuts.keys()) {
    if (!strips.try_emplace(root, Strip{1}).second)
      continue;
    SmallVector<Operation *> reached = {root};
    for (size_t next = 0; next < reached.size(); ++next) {
      const Cut &cut = cuts.find(reached[next])->second;
      for (const Access &access : llvm::concat<const Access>(cut.reads, cut.writes)) {
        for (auto [other, its] : users.lookup(access.storage)) {
          if (its->slidesIn != access.slidesIn || strips.contains(other))
            continue;
          int64_t unit = saturatingMul(strips[cut.op].steps, getStep(access));
          int64_t common = std::gcd(unit, getStep(*its));
          for (Operation *op : reached)
            strips[op].steps = saturatingMul(strips[op].steps, getStep(*its) / common);
          strips[other].steps = unit / common;
          reached.push_back(other);
        }
      }
    }
    int64_t units = 0;
    for (Operation *op : reached)
      units = std::max(units, countUnits(cuts.find(op)->second, strips[op]));
    groups.emplace_back(std::move(reached), units);
  }
  // Ops that share no storage must still get to their ends together.
  int64_t fewest = std::ranges::min(llvm::map_to_vector(groups, [](auto &g) { return g.second; }));
  for (auto &[ops, units] : groups)
    for (Operation *op : ops)
      strips[op].steps = saturatingMul(strips[op].steps, llvm::divideCeilSigned(units, fewest));
  return success(llvm::all_of(
      cuts, [&](const auto &entry) { return strips[entry.first].steps <= kMaxSize >> 12; }));
}

std::optional<Halos> tide::findHalos(const Cuts &cuts) {
  Halos halos;
  if (failed(findSteps(cuts, halos.strips)))
    return std::nullopt;
  for (const auto &[op, cut] : llvm::reverse(cuts)) {
    Strip own = halos.strips[op];
    halos.units = std::max(halos.units, countUnits(cut, own));
    // A sum would count the rows around a tile twice.
    auto isSum = [](const Access &write) { return write.getPeriod() == 0; };
    if (llvm::any_of(cut.writes, isSum) && !llvm::all_of(cut.writes, isSum))
      return std::nullopt;
    for (const Access &read : cut.reads) {
      const Access *write = findWrite(cuts, read);
      if (!write)
        continue;
      Strip &maker = halos.strips[read.storage.getDefiningOp()];
      int64_t step = getStep(read), row = step / read.rows, made = getStep(*write);
      if (saturatingMul(own.steps, step) != saturatingMul(maker.steps, made))
        return std::nullopt;
      auto [first, last] = *read.findFirstRow(read.slidesIn);
      int64_t skipped = read.skipped.empty() ? 0 : read.skipped[read.dim].getConstant();
      int64_t below = (own.before + skipped) * step + read.before * row - first;
      int64_t above = (own.after - skipped) * step + (read.after - 1) * row + last + 1;
      maker.before = std::max(maker.before, llvm::divideCeilSigned(below, made));
      maker.after = std::max(maker.after, llvm::divideCeilSigned(above, made));
      if (saturatingMul(maker.before + maker.after, made) > kMaxSize)
        return std::nullopt;
    }
  }
  return halos;
}
