#include "lowtide/Planning/Packing.h"
#include "../../../lib/Planning/Packing/ExactSearch.h"

#include <algorithm>
#include <gtest/gtest.h>
#include <random>
#include <set>

using namespace lowtide::planning;

namespace {

using Buffer = PackingProblem::Buffer;
constexpr int64_t kAmple = 200'000'000;

class PackingTest : public testing::Test {
protected:
  int64_t below(int64_t limit) { return static_cast<int64_t>(random() % limit); }

  PackingProblem scatter(int buffers, int steps, int longest, int64_t largest) {
    PackingProblem problem;
    for (int buffer = 0; buffer < buffers; ++buffer) {
      int64_t begin = below(steps);
      problem.buffers.push_back({begin, begin + below(longest + 1), below(largest + 1)});
    }
    return problem;
  }

  /// Keeps exactly `bytes` live at every step, which leaves a packer no room.
  PackingProblem churn(int steps, int64_t bytes) {
    PackingProblem problem;
    std::vector<Buffer> live;
    for (int64_t step = 0, room = bytes; step < steps; ++step) {
      for (; room > 0; room -= live.back().bytes)
        live.push_back({step, 0, std::min(room, 1 + below(bytes * 3 / 4))});
      std::erase_if(live, [&](const Buffer &buffer) {
        if (step + 1 < steps && below(3))
          return false;
        problem.buffers.push_back({buffer.begin, step + 1, buffer.bytes});
        room += buffer.bytes;
        return true;
      });
    }
    return problem;
  }

  /// Cuts a full arena of `bytes` into pieces, which therefore fit it.
  PackingProblem shatter(size_t pieces, int64_t bytes) {
    std::vector<Buffer> buffers = {{0, 64, bytes}};
    while (buffers.size() < pieces) {
      Buffer &buffer = buffers[below(std::ssize(buffers))], rest = buffer;
      if (below(2) && buffer.end - buffer.begin > 1)
        buffer.end = rest.begin += 1 + below(buffer.end - buffer.begin - 1);
      else if (buffer.bytes > 1)
        buffer.bytes -= rest.bytes = 1 + below(buffer.bytes - 1);
      else
        continue;
      buffers.push_back(rest);
    }
    return {buffers};
  }

  std::mt19937_64 random{0};
};

Packing packAndCheck(const PackingProblem &problem, std::optional<int64_t> capacity, int64_t work) {
  Packing packing = pack(problem, {capacity, work, std::nullopt});
  EXPECT_EQ(checkPacking(problem, packing.offsets, packing.bytes), std::nullopt);
  EXPECT_LE(getLiveBytes(problem), packing.lowerBound);
  EXPECT_LE(packing.lowerBound, packing.bytes);
  return packing;
}

/// Tries every offset of every buffer, which must be in order of `begin`.
/// `seen` holds the arrangements of live buffers that have led nowhere.
bool fitsByBruteForce(const std::vector<Buffer> &buffers, int64_t capacity,
                      std::vector<int64_t> &offsets, std::set<std::vector<int64_t>> &seen) {
  if (offsets.size() == buffers.size())
    return true;
  const Buffer &buffer = buffers[offsets.size()];
  auto getMask = [](int64_t offset, int64_t bytes) { return ((1U << bytes) - 1) << offset; };
  std::vector<int64_t> arrangement = {std::ssize(offsets)};
  unsigned taken = 0;
  for (size_t other = 0; other < offsets.size(); ++other) {
    if (buffers[other].end > buffer.begin) {
      arrangement.push_back(offsets[other]);
      taken |= getMask(offsets[other], buffers[other].bytes);
    }
  }
  if (!seen.insert(arrangement).second)
    return false;
  for (int64_t offset = 0; offset + buffer.bytes <= capacity; ++offset) {
    if (taken & getMask(offset, buffer.bytes))
      continue;
    offsets.push_back(offset);
    if (fitsByBruteForce(buffers, capacity, offsets, seen))
      return true;
    offsets.pop_back();
  }
  return false;
}

int64_t solveByBruteForce(PackingProblem problem) {
  std::ranges::stable_sort(problem.buffers, {}, &Buffer::begin);
  for (int64_t capacity = getLiveBytes(problem);; ++capacity) {
    std::vector<int64_t> offsets;
    std::set<std::vector<int64_t>> seen;
    if (fitsByBruteForce(problem.buffers, capacity, offsets, seen))
      return capacity;
  }
}

TEST_F(PackingTest, RandomProblemsPassTheCheckerAtAnyEffort) {
  for (int round = 0; round < 300; ++round) {
    PackingProblem problem = scatter(round, 1 + round % 90, 1 + round % 31, 1 + below(1000));
    packAndCheck(problem, std::nullopt, round % 3 == 0 ? 0 : below(1'000'000));
  }
}

TEST_F(PackingTest, AgreesWithBruteForce) {
  int aboveLiveBytes = 0;
  for (int round = 0; round < 1000; ++round) {
    PackingProblem problem = churn(10 + round % 30, 5 + round % 4);
    int64_t least = solveByBruteForce(problem);
    Packing packing = packAndCheck(problem, std::nullopt, kAmple);
    ASSERT_EQ(packing.bytes, least) << "round " << round;
    ASSERT_EQ(packing.lowerBound, least) << "round " << round;
    ASSERT_EQ(packAndCheck(problem, least, kAmple).bytes, least) << "round " << round;
    ASSERT_EQ(packAndCheck(problem, least - 1, kAmple).lowerBound, least) << "round " << round;
    aboveLiveBytes += least > getLiveBytes(problem);
  }
  EXPECT_GE(aboveLiveBytes, 10) << "too few of these problems need a proof";
}

// Most small problems never reach the exact search by way of `pack`.
TEST_F(PackingTest, ExactSearchAloneAgreesWithBruteForce) {
  using namespace packing;
  for (int round = 0; round < 2000; ++round) {
    PackingProblem problem = churn(10 + round % 30, 5 + round % 4);
    problem.buffers.erase(problem.buffers.begin(), problem.buffers.begin() + round % 3);
    int64_t least = solveByBruteForce(problem);
    Instance instance(problem);
    Effort effort({});
    ExactSearch search(instance, effort);
    for (int64_t capacity = instance.maxLoad; capacity < least; ++capacity)
      ASSERT_EQ(search.run(capacity, kAmple), Verdict::DoesNotFit) << "round " << round;
    ASSERT_EQ(search.run(least, kAmple), Verdict::Fits) << "round " << round;
    std::vector<int64_t> offsets(problem.buffers.size());
    for (int item = 0; item < instance.getNumItems(); ++item)
      offsets[instance.items[item].buffer] = search.getOffsets()[item];
    ASSERT_EQ(checkPacking(problem, offsets, least), std::nullopt) << "round " << round;
  }
}

TEST_F(PackingTest, MirroredProblemsHaveTheSameOptimum) {
  for (int round = 0; round < 150; ++round) {
    PackingProblem problem = churn(20, 12), mirrored = problem;
    for (Buffer &buffer : mirrored.buffers)
      buffer = {-buffer.end, -buffer.begin, buffer.bytes};
    Packing packing = packAndCheck(problem, std::nullopt, kAmple);
    ASSERT_EQ(packing.bytes, packing.lowerBound) << "round " << round;
    ASSERT_EQ(packAndCheck(mirrored, std::nullopt, kAmple).bytes, packing.bytes);
  }
}

TEST_F(PackingTest, FindsPerfectPackings) {
  for (int round = 0; round < 60; ++round) {
    PackingProblem problem = shatter(40 + round, 1000);
    EXPECT_EQ(packAndCheck(problem, 1000, kAmple).bytes, 1000) << "round " << round;
  }
}

TEST_F(PackingTest, GivesUpWithoutClaimingAProof) {
  PackingProblem problem = churn(200, 1000);
  Packing packing = packAndCheck(problem, 1000, 0);
  EXPECT_GT(packing.bytes, 1000);
  EXPECT_EQ(packing.lowerBound, 1000);
  Packing late = pack(problem, {.capacity = 1000, .deadline = std::chrono::steady_clock::now()});
  EXPECT_EQ(late.offsets, packing.offsets);
  EXPECT_EQ(late.lowerBound, 1000);
}

TEST_F(PackingTest, DependsOnTheWorkAlone) {
  PackingProblem problem = churn(200, 1000), shuffled = problem;
  std::ranges::shuffle(shuffled.buffers, random);
  constexpr int64_t kWork = 10'000'000;
  Packing packing = packAndCheck(problem, std::nullopt, kWork);
  EXPECT_LT(packing.work, kWork + kWork / 10);
  EXPECT_LT(packing.bytes, packAndCheck(problem, std::nullopt, 0).bytes);
  EXPECT_EQ(packAndCheck(problem, std::nullopt, kWork).offsets, packing.offsets);
  EXPECT_EQ(packAndCheck(shuffled, std::nullopt, kWork).bytes, packing.bytes);
}

TEST_F(PackingTest, ProvesOptimaOfHugeCoprimeSizes) {
  constexpr int64_t kScale = kMaxPackedBytes / 128, kLast = std::numeric_limits<int64_t>::max();
  for (int proofs = 0; proofs < 3;) {
    PackingProblem problem = churn(12, 7);
    int64_t least = solveByBruteForce(problem);
    if (least == getLiveBytes(problem))
      continue;
    ++proofs;
    for (Buffer &buffer : problem.buffers)
      buffer = {buffer.begin == 0 ? -kLast : buffer.begin, buffer.end == 12 ? kLast : buffer.end,
                buffer.bytes * kScale + below(100)};
    ASSERT_EQ(checkPackingProblem(problem), std::nullopt);
    Packing packing = packAndCheck(problem, std::nullopt, kAmple);
    EXPECT_EQ(packing.bytes / kScale, least);
    EXPECT_EQ(packing.bytes, packing.lowerBound);
  }
}

TEST_F(PackingTest, DeepNestingNeedsNoSearch) {
  PackingProblem problem;
  for (int64_t depth = 0; depth < 50'000; ++depth) {
    problem.buffers.push_back({depth, 100'000 - depth, 1 + below(9)});
    problem.buffers.push_back({depth, depth + 1, 1 + below(9)});
  }
  EXPECT_EQ(packAndCheck(problem, std::nullopt, 0).bytes, getLiveBytes(problem));
}

TEST(PackingChecker, NamesEachFault) {
  PackingProblem problem{{{0, 2, 8}, {1, 3, 4}, {2, 4, 8}, {1, 1, 12}, {0, 4, 0}}};
  auto check = [&](const std::vector<int64_t> &offsets, int64_t bytes) {
    return checkPacking(problem, offsets, bytes);
  };
  EXPECT_EQ(check({0, 8, 0, 0, 3}, 12), std::nullopt);
  EXPECT_EQ(check({0, 7, 0, 0, 0}, 12), "buffers 0 and 1 overlap");
  EXPECT_EQ(check({0, 2, 8, 0, 0}, 16), "buffers 0 and 1 overlap");
  EXPECT_EQ(check({0, 8, 6, 0, 0}, 16), "buffers 1 and 2 overlap");
  EXPECT_EQ(check({4, 0, 3, 0, 0}, 16), "buffers 1 and 2 overlap");
  EXPECT_EQ(check({0, 8, 0, 0, 0}, 11), "buffer 1 lies outside the arena");
  EXPECT_EQ(check({-1, 8, 0, 0, 0}, 12), "buffer 0 lies outside the arena");
  EXPECT_EQ(check({0, std::numeric_limits<int64_t>::max(), 0, 0, 0}, 12),
            "buffer 1 lies outside the arena");
  EXPECT_EQ(check({0, 8}, 12), "there is not one offset for each buffer");
}

TEST(PackingChecker, NamesEachFaultOfAProblem) {
  EXPECT_EQ(checkPackingProblem({{{0, 1, kMaxPackedBytes}, {1, 1, 0}}}), std::nullopt);
  EXPECT_EQ(checkPackingProblem({{{0, 1, 1}, {2, 1, 1}}}), "buffer 1 ends before it begins");
  EXPECT_EQ(checkPackingProblem({{{0, 1, -1}}}), "buffer 0 has a negative size");
  EXPECT_EQ(checkPackingProblem({{{0, 1, kMaxPackedBytes}, {1, 2, 1}}}),
            "the sizes add up to more than 2^61 bytes");
}

} // namespace
