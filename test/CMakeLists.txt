find_package(GTest REQUIRED)
add_executable(lowtide-unit-tests
  Runtime/Cpu/BfloatProductTest.cpp
  Runtime/Cuda/ReplayTest.cpp
  Runtime/ExecutorTest.cpp
  Runtime/Format/ProgramFileTest.cpp
  Support/SizeTest.cpp)
add_subdirectory(Planning)
target_compile_definitions(lowtide-unit-tests PRIVATE
  LOWTIDE_TEST_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(lowtide-unit-tests PRIVATE LowtidePlanning LowtideRuntime GTest::gtest_main)

if(LOWTIDE_SANITIZE)
  add_subdirectory(Fuzz)
endif()
if(LOWTIDE_BUILD_COMPILER OR LOWTIDE_BUILD_BRIDGE)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  find_path(LOWTIDE_CUDA_INCLUDE_DIR cuda.h REQUIRED
    HINTS ${Python_SITELIB}/nvidia/cu13/include PATHS /usr/local/cuda/include)
endif()
if(LOWTIDE_BUILD_COMPILER)
  target_sources(lowtide-unit-tests PRIVATE Analysis/CostTest.cpp Nest/NestTest.cpp)
  target_link_libraries(lowtide-unit-tests PRIVATE LowtideAnalysis)
  add_subdirectory(Emulator)
  configure_file(lit.site.cfg.py.in lit.site.cfg.py @ONLY)
endif()
if(LOWTIDE_BUILD_BRIDGE)
  add_subdirectory(DryGpu)
endif()
