add_library(LowtidePlanning STATIC
  Budget.cpp
  Device.cpp
  MinCut.cpp
  Schedule.cpp
  ScheduleChecker.cpp
  Timeline.cpp)
add_subdirectory(Packing)
