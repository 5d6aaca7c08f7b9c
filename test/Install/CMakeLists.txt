# Another project, which test/python/test_install.py builds against an installed Lowtide.
cmake_minimum_required(VERSION 3.25)
project(PrintPeak LANGUAGES CXX)

find_package(Lowtide 0.1 REQUIRED)
add_executable(print-peak print-peak.cpp)
target_link_libraries(print-peak PRIVATE Lowtide::Transforms)
