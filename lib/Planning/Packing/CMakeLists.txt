target_sources(LowtidePlanning PRIVATE
  Arena.cpp
  ArenaChecker.cpp
  ExactSearch.cpp
  FillGaps.cpp
  Greedy.cpp
  Instance.cpp
  MergeSegments.cpp
  Occupancy.cpp
  OrderSearch.cpp
  Packing.cpp
  PackingChecker.cpp)
