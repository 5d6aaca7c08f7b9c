add_library(LowtidePlanning STATIC
  Budget.cpp
  Device.cpp
  MinCut.cpp)
find_package(Threads REQUIRED)
target_link_libraries(LowtidePlanning PUBLIC Threads::Threads)
add_subdirectory(Packing)
add_subdirectory(Scheduling)
