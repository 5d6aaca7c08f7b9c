#include "lowtide/Runtime/Link.h"
#include "lowtide/Runtime/Program.h"

#include <gtest/gtest.h>
#include <numeric>

using namespace lowtide::runtime;

namespace {

/// The faults here are planted, to show that the emulator would catch them in a plan.
struct EmulatedLink : testing::Test {
  std::shared_ptr<Link::Transfer> start() {
    return link.start(nullptr, Direction::ToHost, target.data(), source.data(), std::ssize(source),
                      std::make_shared<int>());
  }

  static std::string getFault(Link::Transfer &transfer) {
    try {
      transfer.wait(nullptr);
      return "";
    } catch (const Error &error) {
      return error.what();
    }
  }

  Link &link = Link::get(LOWTIDE_EMULATOR, 0);
  std::string source = "abcd", target = "....";
};

TEST_F(EmulatedLink, AReadWithoutAWaitFindsPoison) {
  auto transfer = start();
  EXPECT_EQ(target, "\xFF\xFF\xFF\xFF");
  transfer->wait(nullptr);
  EXPECT_EQ(target, "abcd");
}

TEST_F(EmulatedLink, AnEarlyReuseOfEitherEndIsReported) {
  auto transfer = start();
  source[3] = 'x';
  EXPECT_NE(getFault(*transfer).find("source of a copy was changed"), std::string::npos);
  transfer = start();
  target[0] = 'x';
  EXPECT_NE(getFault(*transfer).find("target of a copy was written"), std::string::npos);
}

TEST_F(EmulatedLink, ADroppedTransferIsStillWaitedFor) {
  start();
  EXPECT_EQ(target, "abcd");
}

TEST_F(EmulatedLink, BorrowedMemoryIsPinnedOnce) {
  const char *first = link.borrow(nullptr, 1000).get();
  std::shared_ptr<char> again = link.borrow(nullptr, 900);
  EXPECT_EQ(again.get(), first);
  EXPECT_NE(link.borrow(nullptr, 900).get(), first);
  EXPECT_THROW(link.pin(int64_t{1} << 50), Error);
}

TEST_F(EmulatedLink, LargeMemoryIsPinnedAndCopiedInPieces) {
  constexpr int64_t kPiece = 1 << 16, kBytes = 3 * kPiece + 5;
  static Link &pieces = *new Link(LOWTIDE_EMULATOR, kPiece);
  std::shared_ptr<char> pinned = pieces.pin(kBytes);
  std::string sent(kBytes, 0), fetched(kBytes, 0);
  std::iota(sent.begin(), sent.end(), 0);
  pieces.start(nullptr, Direction::ToHost, pinned.get(), sent.data(), kBytes, pinned);
  pieces.start(nullptr, Direction::ToDevice, fetched.data(), pinned.get(), kBytes, pinned);
  EXPECT_EQ(fetched, sent);
  // This link takes all of it for one piece.
  EXPECT_THROW(link.start(nullptr, Direction::ToHost, pinned.get(), sent.data(), kBytes, pinned),
               Error);
}

} // namespace
