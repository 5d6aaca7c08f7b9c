//===- Passes.td - The passes that plan a graph ---------------------------===//

#ifndef LOWTIDE_TRANSFORMS_PASSES_TD
#define LOWTIDE_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

class Tide_Pass<string name> : Pass<name, "::lowtide::tide::GraphOp">;

//===----------------------------------------------------------------------===//
// Schedule
//===----------------------------------------------------------------------===//

def RecomputeFusiblePass : Tide_Pass<"tide-recompute-fusible"> {
  let summary = "Recompute in backward the pointwise values that will fuse into their readers";
  let description = [{
    Saves the fewest bytes from which backward's pointwise ops can be fed, by a minimum cut, and
    copies the ops beyond the cut into backward. Runs before `tide-fuse`. Calls, reductions, values
    that a backward call reads and values whose readers a call separates are never recomputed here,
    because that would cost time.
  }];
}

def FusePass : Tide_Pass<"tide-fuse"> {
  let summary = "Fuse pointwise ops and reductions into kernels";
  let description = [{
    Replaces every `linalg.generic` and `tide.pad` by `tide.kernel`s. Pointwise producers are
    inlined into their readers, reductions with too little parallelism are split in two, and nests
    that walk the same memory are merged. It sees through views by splitting loops, and does not
    fuse across a call where that would keep more bytes alive.
  }];
}

def MergeRecomputationPass : Tide_Pass<"tide-merge-recomputation"> {
  let summary = "Make the saved operands of backward's calls again inside its kernels";
  let description = [{
    Runs on a fused graph without buffers. If a kernel near the call already reads all that the
    operand is made from, it stores the operand too, and the call goes after it. That must cost well
    under a kernel of the operand's own. It is still a write, so `tide-plan` offers the result to
    `tide-rematerialize` as an alternative.
  }];
}

def RematerializePass : Tide_Pass<"tide-rematerialize"> {
  let summary = "Reorder and recompute until the peak is within a budget";
  let description = [{
    Runs on a fused graph without buffers. One search finds the frontier of peak against time, and
    the budget picks a plan on it. A value may be recomputed many times, and one result of a kernel
    is recomputed by the slice of the kernel that it needs. Calls with effects, readers of written
    or transient inputs, and the ops that finish gradients run once and keep their order.

    Each of `alternatives` is run on a copy of the graph, and the frontier takes the best of all.
    `placement` is run on the result, and must record `peak_bytes`. If that overshoots a size, the
    pass starts again from the next plan on the frontier.
  }];
  let options = [
    Option<"budget", "budget", "std::string", "\"auto\"",
           "auto, lean, min, or a size such as 1048576 or 12GiB">,
    Option<"problemFile", "save-problem", "std::string", "",
           "Also write the scheduling problem to this file, for the benchmarks">,
    ListOption<"alternatives", "alternatives", "::mlir::OpPassManager",
               "Pipelines that may trade time for memory, each as tide.graph(...)">,
    ListOption<"placement", "placement", "::mlir::OpPassManager",
               "The passes that place a schedule in memory, as tide.graph(...)">
  ];
}

def StageBackwardPass : Tide_Pass<"tide-stage-backward"> {
  let summary = "Hand over gradients as they are finished";
  let description = [{
    Moves each `tide.gradient` up to the last read of its value and of its input, and ends a stage
    whenever enough bytes of gradients are waiting. So accumulation never holds a second full set,
    and a hook may update a weight as soon as its gradient arrives.
  }];
  let options = [
    Option<"stageBytes", "stage-bytes", "int64_t", "1 << 18",
           "End a stage when this many bytes of gradients are waiting">
  ];
}

//===----------------------------------------------------------------------===//
// Buffers
//===----------------------------------------------------------------------===//

def PrintLivenessPass : Tide_Pass<"tide-print-liveness"> {
  let summary = "Report the bytes and live range of each storage as remarks";
}

def AssignBuffersPass : Tide_Pass<"tide-assign-buffers"> {
  let summary = "Give each result a buffer, reusing those of dying operands";
  let description = [{
    Runs on a fused graph. A kernel's result takes the buffer of an operand of the same size that
    dies there and is read exactly where the result is written. Saved values and saved outputs are
    donated to backward in this way. An input is reused if it is `donated`, or if the result is
    what `tide.write` would copy into it.
  }];
}

def InsertReleasesPass : Tide_Pass<"tide-insert-releases"> {
  let summary = "Release each input, tangent and buffer at its last use";
  let description = [{
    This is input-list clearing. The executor holds no reference beyond a `tide.release`, so an
    input that backward does not read is not saved, and a tangent dies as soon as it is consumed.
  }];
}

//===----------------------------------------------------------------------===//
// Arena
//===----------------------------------------------------------------------===//

def AssignOffsetsPass : Tide_Pass<"tide-assign-offsets"> {
  let summary = "Place arena buffers at static offsets in a few segments";
  let description = [{
    Runs after `tide-insert-releases`. Segments hold idle bytes only where that does not raise the
    peak, with or without the gradients, and hardly any between forward and backward. Records the
    peak as `peak_bytes`.
  }];
}

def VerifyPlanPass : Tide_Pass<"tide-verify-plan"> {
  let summary = "Check a finished plan";
  let description = [{
    Replays the plan without the liveness analysis. Every read must find its value still in its
    buffer, live slots must not overlap, what escapes must own its memory, everything must be
    released once, and the peak must be the recorded one and within the budget.
  }];
}

#endif // LOWTIDE_TRANSFORMS_PASSES_TD
