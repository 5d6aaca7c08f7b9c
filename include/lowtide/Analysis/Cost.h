//===- Cost.h - The predicted time of a graph's ops -----------------------===//

#ifndef LOWTIDE_ANALYSIS_COST_H
#define LOWTIDE_ANALYSIS_COST_H

#include "lowtide/Dialect/Tide.h"
#include "lowtide/Planning/Device.h"

namespace lowtide::tide {

struct Nest;

/// The device that `graph` names. Reports an error and returns null if unknown.
const planning::Device *getDevice(GraphOp graph);

/// That device with the graph's own `rates`. Reports an error if either is invalid.
std::optional<planning::Device> getCostModel(GraphOp graph);

planning::Work getWork(GraphOp graph, const Nest &nest, const planning::Device &device);
planning::Work getWork(GraphOp graph, mlir::Operation *op, const planning::Device &device);
/// The time for which a copy occupies the link.
double getCopySeconds(const planning::Device &device, int64_t bytes);

/// The predicted time of one op of `graph`.
double getSeconds(GraphOp graph, const planning::Device &device, mlir::Operation *op);

/// The predicted time of the step in eager PyTorch, if the graph describes it.
/// Call it after fusion and before tide-rematerialize changes the graph.
std::optional<double> getEagerSeconds(GraphOp graph, const planning::Device &device);

/// How many full tiles `stream` runs for, at the bounds.
double countTiles(GraphOp graph, StreamOp stream);

} // namespace lowtide::tide

#endif // LOWTIDE_ANALYSIS_COST_H
