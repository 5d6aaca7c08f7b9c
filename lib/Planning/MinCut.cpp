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

/// Dinic's maximum flow, but the sink is entered from every depth at once, so a
/// long chain with many ways out takes one round and not one for each. Edge
/// `e ^ 1` is the reverse of edge `e`.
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
    for (layer(source, sink); reaches(sink); layer(source, sink))
      pushBlockingFlow(source, sink);
  }

  bool reaches(size_t vertex) const { return depth[vertex] >= 0; }

private:
  struct Edge {
    size_t to;
    int64_t capacity;
  };

  void layer(size_t source, size_t sink) {
    depth.assign(outgoing.size(), -1);
    depth[source] = 0;
    std::vector<size_t> queue = {source};
    for (size_t next = 0; next < queue.size(); ++next) {
      for (size_t edge : outgoing[queue[next]]) {
        if (edges[edge].capacity > 0 && !reaches(edges[edge].to)) {
          depth[edges[edge].to] = depth[queue[next]] + 1;
          if (edges[edge].to != sink)
            queue.push_back(edges[edge].to);
        }
      }
    }
  }

  /// A vertex passes on all that it can before it reports back.
  void pushBlockingFlow(size_t source, size_t sink) {
    struct Visit {
      size_t vertex;
      int64_t offered, passed = 0;
    };
    std::vector<size_t> tried(outgoing.size(), 0);
    std::vector<Visit> path = {{source, kUnlimited}};
    while (true) {
      auto [vertex, offered, passed] = path.back();
      if (vertex != sink && passed < offered && tried[vertex] < outgoing[vertex].size()) {
        auto [to, capacity] = edges[outgoing[vertex][tried[vertex]]];
        if (capacity > 0 && (to == sink || depth[to] == depth[vertex] + 1))
          path.push_back({to, std::min(capacity, offered - passed)});
        else
          ++tried[vertex];
        continue;
      }
      path.pop_back();
      if (path.empty())
        return;
      int64_t flow = vertex == sink ? offered : passed;
      size_t from = path.back().vertex, edge = outgoing[from][tried[from]];
      edges[edge].capacity -= flow;
      edges[edge ^ 1].capacity += flow;
      path.back().passed += flow;
      tried[from] += flow < offered; // That way is blocked for the rest of this round.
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
