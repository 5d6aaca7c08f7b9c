// RUN: lowtide-opt %s --tide-plan=budget=min | FileCheck %s --check-prefix=MOVED
// RUN: lowtide-opt %s --tide-plan=budget=17MiB | FileCheck %s --check-prefix=HIDDEN
// RUN: sed 's/, host_budget = [0-9]*//' %s | lowtide-opt --tide-plan=budget=min \
// RUN:   | FileCheck %s --check-prefix=KEPT
// RUN: sed 's/host_budget = [0-9]*/host_budget = 4194304/' %s \
// RUN:   | lowtide-opt --tide-plan=budget=min | FileCheck %s --check-prefix=CRAMPED

// No value can be made again, so only the host can take them. Each has 4 MiB.
// KEPT: peak_bytes = 25165824
// KEPT-NOT: tide.copy
// CRAMPED: host_bytes = 4194304
// CRAMPED-SAME: peak_bytes = 20971520

// MOVED: peak_bytes = 12582912
// MOVED: tide.segment host
// MOVED: tide.copy to_host
// MOVED: tide.end_forward
// MOVED: tide.copy to_device

// With room to spare, a call runs between a copy's start and its wait.
// HIDDEN: %[[A:[a-z0-9_]+]] = tide.call ordered "test::a"
// HIDDEN: %[[AWAY:[a-z0-9_]+]] = tide.copy to_host(%[[A]])
// HIDDEN-NOT: tide.wait
// HIDDEN: tide.call ordered "test::b"
// HIDDEN: tide.wait %[[AWAY]] from %[[A]]
!t = tensor<1048576xf32>
#l = #tide.layout<[1048576]>
tide.graph version 2 attributes {device = "t4", host_budget = 67108864} {
  %x = tide.input 0 <[1048576]> : !t
  %a = tide.call ordered "test::a"(%x) layouts [#l] {out = "out"} : (!t) -> !t
  %b = tide.call ordered "test::b"(%a) layouts [#l] {out = "out"} : (!t) -> !t
  %c = tide.call ordered "test::c"(%b) layouts [#l] {out = "out"} : (!t) -> !t
  %d = tide.call ordered "test::d"(%c) layouts [#l] {out = "out"} : (!t) -> !t
  %e = tide.call ordered "test::e"(%d) layouts [#l] {out = "out"} : (!t) -> !t
  tide.end_forward
  %dd = tide.call ordered "test::back"(%e, %d) layouts [#l] {out = "out"} : (!t, !t) -> !t
  %dc = tide.call ordered "test::back"(%dd, %c) layouts [#l] {out = "out"} : (!t, !t) -> !t
  %db = tide.call ordered "test::back"(%dc, %b) layouts [#l] {out = "out"} : (!t, !t) -> !t
  %da = tide.call ordered "test::back"(%db, %a) layouts [#l] {out = "out"} : (!t, !t) -> !t
  tide.gradient 0 is %da : !t
}
