//===- MinCut.cpp - Choose the values that cross into backward ------------===//
//
// Each value is an edge from its "computed" vertex to its "available" vertex.
// Flow runs against the data, from what backward needs to what cannot be
// recomputed, so the side that the source still reaches is the least one.
//
//===----------------------------------------------------------------------===//

#include "lowtide/Planning/MinCut.h"

#include <algorithm>
#include <limits>

using namespace lowtide::planning;

namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max() / 2;

/// Dinic's maximum flow. Edge `e ^ 1` is the reverse of edge `e`.
class Network {
public:
  explicit Network(size_t vertices) : outgoing(vertices) {}

  void connect(size_t from, size_t to, int64_t capacity) {
    outgoing[from].push_back(edges.size());
    edges.push_back({to, capacity});
    outgoing[to].push_back(edges.size());
    edges.push_back({from, 0});
  }

  void saturate(size_t source, size_t sink) {
    for (layer(source); reaches(sink); layer(source))
      pushBlockingFlow(source, sink);
  }

  bool reaches(size_t vertex) const { return depth[vertex] >= 0; }

private:
  struct Edge {
    size_t to;
    int64_t capacity;
  };

  void layer(size_t source) {
    depth.assign(outgoing.size(), -1);
    depth[source] = 0;
    std::vector<size_t> queue = {source};
    for (size_t next = 0; next < queue.size(); ++next) {
      for (size_t edge : outgoing[queue[next]]) {
        if (edges[edge].capacity > 0 && !reaches(edges[edge].to)) {
          depth[edges[edge].to] = depth[queue[next]] + 1;
          queue.push_back(edges[edge].to);
        }
      }
    }
  }

  void pushBlockingFlow(size_t source, size_t sink) {
    std::vector<size_t> tried(outgoing.size(), 0), path;
    while (true) {
      size_t vertex = path.empty() ? source : edges[path.back()].to;
      if (vertex == sink) {
        int64_t flow = kUnlimited;
        for (size_t edge : path)
          flow = std::min(flow, edges[edge].capacity);
        for (size_t edge : path) {
          edges[edge].capacity -= flow;
          edges[edge ^ 1].capacity += flow;
        }
        path.clear();
      } else if (tried[vertex] < outgoing[vertex].size()) {
        size_t edge = outgoing[vertex][tried[vertex]];
        if (edges[edge].capacity > 0 && depth[edges[edge].to] == depth[vertex] + 1)
          path.push_back(edge);
        else
          ++tried[vertex];
      } else if (path.empty()) {
        return;
      } else {
        depth[vertex] = -1; // A dead end for the rest of this layering.
        path.pop_back();
      }
    }
  }

  std::vector<Edge> edges;
  std::vector<std::vector<size_t>> outgoing;
  std::vector<int> depth;
};

} // namespace

std::vector<bool> lowtide::planning::solveMinCut(const std::vector<CutNode> &nodes) {
  auto available = [](size_t node) { return 2 * node; };
  auto computed = [](size_t node) { return 2 * node + 1; };
  size_t source = 2 * nodes.size(), sink = source + 1;
  Network network(sink + 1);
  for (size_t node = 0; node < nodes.size(); ++node) {
    network.connect(available(node), computed(node), nodes[node].weight);
    if (nodes[node].needed)
      network.connect(source, available(node), kUnlimited);
    if (!nodes[node].recomputable) {
      network.connect(computed(node), sink, kUnlimited);
      continue;
    }
    for (int input : nodes[node].inputs)
      network.connect(computed(node), available(input), kUnlimited);
  }
  network.saturate(source, sink);
  std::vector<bool> recomputed(nodes.size());
  for (size_t node = 0; node < nodes.size(); ++node)
    recomputed[node] = network.reaches(computed(node));
  return recomputed;
}
