target_sources(lowtide-unit-tests PRIVATE
  ArenaTest.cpp
  PackingTest.cpp)
