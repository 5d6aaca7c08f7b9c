target_sources(LowtidePlanning PRIVATE
  Evictor.cpp
  Profile.cpp
  Refiner.cpp
  Schedule.cpp
  ScheduleChecker.cpp
  Timeline.cpp)
