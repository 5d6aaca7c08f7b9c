target_sources(LowtidePlanning PRIVATE
  Arena.cpp
  ArenaChecker.cpp
  ExactSearch.cpp
  Greedy.cpp
  Instance.cpp
  Occupancy.cpp
  OrderSearch.cpp
  Packing.cpp
  PackingChecker.cpp)
