//===- Instance.cpp - A packing problem as the solvers see it -------------===//

#include "Instance.h"

#include <numeric>
#include <tuple>

using namespace lowtide::planning;
using namespace lowtide::planning::packing;

static std::vector<Item> cutIntoSections(const PackingProblem &problem) {
  std::vector<std::tuple<int64_t, bool, int>> events; // At one time, ends come first.
  for (int index = 0; index < std::ssize(problem.buffers); ++index) {
    const PackingProblem::Buffer &buffer = problem.buffers[index];
    if (buffer.bytes > 0 && buffer.begin < buffer.end) {
      events.emplace_back(buffer.begin, true, index);
      events.emplace_back(buffer.end, false, index);
    }
  }
  std::ranges::sort(events);
  std::vector<Item> items;
  std::vector<int> begins(problem.buffers.size());
  int sections = 0;
  bool growing = false;
  for (auto [time, starts, index] : events) {
    sections += growing && !starts;
    growing = starts;
    if (starts)
      begins[index] = sections;
    else
      items.push_back({{begins[index], sections}, problem.buffers[index].bytes, index});
  }
  // This order leaves nothing to depend on the order of the problem's buffers.
  std::ranges::sort(items, {}, [](const Item &item) {
    return std::tuple(item.begin, -item.end, -item.size, item.buffer);
  });
  return items;
}

Instance::Instance(const PackingProblem &problem) : Instance(cutIntoSections(problem)) {}

Instance::Instance(std::vector<Item> sorted) : items(std::move(sorted)), loads(1, 0) {
  for (const Item &item : items) {
    loads.resize(std::max<size_t>(loads.size(), item.end + 1), 0);
    loads[item.begin] += item.size;
    loads[item.end] -= item.size;
    grain = std::gcd(grain, item.size);
  }
  std::partial_sum(loads.begin(), loads.end(), loads.begin());
  maxLoad = std::ranges::max(loads);
  loads.pop_back();
}

int64_t Instance::getHeight(const Offsets &offsets) const {
  int64_t height = 0;
  for (size_t item = 0; item < items.size(); ++item)
    height = std::max(height, offsets[item] + items[item].size);
  return height;
}

std::vector<int64_t> Instance::getPeakLoads() const {
  std::vector<int64_t> peaks(items.size());
  std::vector<int> records; // The sections from here on that top all before them, last first.
  int next = getNumSections();
  for (int item = getNumItems() - 1; item >= 0; --item) {
    while (next > items[item].begin) {
      --next;
      while (!records.empty() && loads[records.back()] <= loads[next])
        records.pop_back();
      records.push_back(next);
    }
    peaks[item] = loads[*std::ranges::upper_bound(records, items[item].end, std::greater())];
  }
  return peaks;
}

std::vector<Part> packing::decompose(const Instance &instance, std::vector<int64_t> &offsets) {
  // The chain of an item is it and the later ones that it meets, directly or
  // through each other. They are neighbours in the order of the items.
  struct Chain {
    int next, end; ///< The first item and the first section past it.
  };
  const std::vector<Item> &items = instance.items;
  int count = instance.getNumItems();
  std::vector<Chain> chains(count);
  for (int item = count - 1; item >= 0; --item) {
    Chain chain{item + 1, items[item].end};
    while (chain.next < count && items[chain.next].begin < chain.end)
      chain = {chains[chain.next].next, std::max(chain.end, chains[chain.next].end)};
    chains[item] = chain;
  }

  // An item that lasts as long as its chain can go beneath it: taking it out of
  // any packing leaves an empty band, into which what was below can rise.
  std::vector<Part> parts;
  std::vector<const Item *> beneath;
  for (int index = 0; index < count;) {
    const Item &first = items[index];
    while (!beneath.empty() && beneath.back()->end <= first.begin)
      beneath.pop_back();
    int64_t base = beneath.empty() ? 0 : offsets[beneath.back()->buffer] + beneath.back()->size;
    if (first.end == chains[index].end) {
      offsets[first.buffer] = base;
      beneath.push_back(&first);
      ++index;
      continue;
    }
    std::vector<Item> chain(items.begin() + index, items.begin() + chains[index].next);
    for (Item &item : chain) {
      item.begin -= first.begin;
      item.end -= first.begin;
    }
    parts.push_back({Instance(std::move(chain)), base});
    index = chains[index].next;
  }
  return parts;
}
