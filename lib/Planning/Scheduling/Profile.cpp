//===- Profile.cpp - Memory over a list of steps that is being edited -----===//

#include "Profile.h"

#include <algorithm>
#include <bit>

using namespace lowtide::planning;

/// Rebalancing leaves at most this many steps in a bucket.
static constexpr size_t kBucketSteps = 8;

void Profile::Summary::append(const Summary &next) {
  int64_t bytes = change + next.peak.bytes;
  peak.steps = (bytes <= peak.bytes ? peak.steps : 0) + (bytes >= peak.bytes ? next.peak.steps : 0);
  peak.bytes = std::max(peak.bytes, bytes);
  change += next.change;
}

Profile::Profile() : entries(1), buckets{{kEnd}} { rebalance(); }

void Profile::renumber(size_t bucket, size_t from) {
  const std::vector<int> &steps = buckets[bucket];
  for (size_t index = from; index < steps.size(); ++index)
    entries[steps[index]].place = Place{bucket} << 32 | index;
  work += static_cast<int64_t>(steps.size() - from) / 4;
}

void Profile::insert(int step, Place place) {
  if (step >= std::ssize(entries))
    entries.resize(step + 1);
  entries[step] = {};
  std::vector<int> &steps = buckets[getBucket(place)];
  steps.insert(steps.begin() + static_cast<ptrdiff_t>(getIndex(place)), step);
  renumber(getBucket(place), getIndex(place));
  markStale(step);
  ++count;
}

void Profile::remove(int step) {
  Place place = entries[step].place;
  std::vector<int> &steps = buckets[getBucket(place)];
  steps.erase(steps.begin() + static_cast<ptrdiff_t>(getIndex(place)));
  renumber(getBucket(place), getIndex(place));
  markStale(step);
  --count;
}

std::vector<int> Profile::getSteps() const {
  std::vector<int> steps;
  steps.reserve(count);
  for (const std::vector<int> &bucket : buckets)
    steps.insert(steps.end(), bucket.begin(), bucket.end());
  steps.pop_back();
  return steps;
}

void Profile::rebalance() {
  std::vector<int> steps = getSteps();
  steps.push_back(kEnd);
  size_t leaves = std::bit_ceil((steps.size() + kBucketSteps - 1) / kBucketSteps);
  buckets.resize(leaves);
  tree.resize(2 * leaves);
  isStale.assign(leaves, 0);
  stale.clear();
  auto start = [&](size_t bucket) {
    return steps.begin() + static_cast<ptrdiff_t>(bucket * steps.size() / leaves);
  };
  for (size_t bucket = 0; bucket < leaves; ++bucket) {
    buckets[bucket].assign(start(bucket), start(bucket + 1));
    renumber(bucket, 0);
    tree[leaves + bucket] = summarize(bucket, 0, buckets[bucket].size());
  }
  for (size_t node = leaves; --node > 0;) {
    tree[node] = tree[2 * node];
    tree[node].append(tree[2 * node + 1]);
  }
  wasted = 0;
}

int Profile::getNext(int step) const {
  size_t bucket = getBucket(getPlace(step)), index = getIndex(getPlace(step)) + 1;
  for (; index == buckets[bucket].size(); index = 0)
    ++bucket;
  return buckets[bucket][index];
}

int Profile::getPrevious(int step) const {
  size_t bucket = getBucket(getPlace(step)), index = getIndex(getPlace(step));
  while (index == 0 && bucket > 0)
    index = buckets[--bucket].size();
  return index == 0 ? -1 : buckets[bucket][index - 1];
}

Profile::Summary Profile::summarize(size_t bucket, size_t first, size_t last) {
  const std::vector<int> &steps = buckets[bucket];
  Summary summary;
  for (size_t index = first; index < std::min(last, steps.size()); ++index)
    summary.append({entries[steps[index]].change, {entries[steps[index]].rise, 1}});
  work += std::ssize(steps);
  wasted += std::max<int64_t>(std::ssize(steps) - 2 * kBucketSteps, 0);
  return summary;
}

Profile::Summary Profile::summarizeBuckets(size_t first, size_t last) {
  Summary left, right;
  for (first += buckets.size(), last += buckets.size(); first < last; first /= 2, last /= 2) {
    if (first % 2 != 0)
      left.append(tree[first++]);
    if (last % 2 != 0) {
      Summary joined = tree[--last];
      joined.append(right);
      right = joined;
    }
    work += 2;
  }
  left.append(right);
  return left;
}

void Profile::refresh() {
  if (stale.empty())
    return;
  // In order, so that paths that meet on the way up are climbed once.
  std::ranges::sort(stale);
  for (size_t &node : stale) {
    isStale[node] = 0;
    tree[buckets.size() + node] = summarize(node, 0, buckets[node].size());
    node += buckets.size();
  }
  while (stale.front() > 1) {
    size_t kept = 0;
    for (size_t child : stale) {
      size_t node = child / 2;
      if (kept > 0 && stale[kept - 1] == node)
        continue;
      tree[node] = tree[2 * node];
      tree[node].append(tree[2 * node + 1]);
      stale[kept++] = node;
    }
    stale.resize(kept);
    work += static_cast<int64_t>(kept);
  }
  stale.clear();
}

Peak Profile::getPeak() {
  refresh();
  return tree[1].peak;
}

int64_t Profile::getPeak(Place first, Place last) {
  if (first >= last)
    return Peak().bytes;
  refresh();
  size_t low = getBucket(first), high = getBucket(last);
  Summary summary{summarizeBuckets(0, low).change + summarize(low, 0, getIndex(first)).change, {}};
  summary.append(
      summarize(low, getIndex(first), low < high ? buckets[low].size() : getIndex(last)));
  if (low < high) {
    summary.append(summarizeBuckets(low + 1, high));
    summary.append(summarize(high, 0, getIndex(last)));
  }
  return summary.peak.bytes;
}

int Profile::findPeakStep() {
  int64_t wanted = getPeak().bytes;
  size_t node = 1;
  while (node < buckets.size()) {
    node *= 2;
    if (tree[node].peak.bytes != wanted)
      wanted -= tree[node++].change;
  }
  for (int step : buckets[node - buckets.size()]) {
    if (entries[step].rise == wanted)
      return step;
    wanted -= entries[step].change;
  }
  return kEnd;
}
