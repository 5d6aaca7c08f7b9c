target_sources(LowtidePlanning PRIVATE
  Arena.cpp
  ArenaChecker.cpp)
