add_library(LowtidePlanning STATIC
  Budget.cpp
  Device.cpp
  MinCut.cpp)
add_subdirectory(Packing)
add_subdirectory(Scheduling)
