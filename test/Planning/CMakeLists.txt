target_sources(lowtide-unit-tests PRIVATE
  MinCutTest.cpp
  ScheduleTest.cpp)
add_subdirectory(Packing)
