target_sources(lowtide-unit-tests PRIVATE
  BudgetTest.cpp
  MinCutTest.cpp
  ScheduleTest.cpp)
add_subdirectory(Packing)
