# The emulator is built with the tests, and never installed.

add_executable(lowtide-emulate lowtide-emulate.cpp)
target_include_directories(lowtide-emulate SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
target_link_libraries(lowtide-emulate PRIVATE LLVM)

add_library(lowtide-emulator SHARED
  Copies.cpp Driver.cpp Grid.cpp Hardware.cpp Math.cpp Modules.cpp Sanitizer.cpp)
target_include_directories(lowtide-emulator SYSTEM PUBLIC ${LOWTIDE_CUDA_INCLUDE_DIR})
target_link_libraries(lowtide-emulator PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(lowtide-emulator PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_dependencies(lowtide-emulator lowtide-emulate)

if(LOWTIDE_BUILD_BRIDGE)
  add_library(lowtide-caching-allocator MODULE CachingAllocator.cpp)
  target_link_libraries(lowtide-caching-allocator PRIVATE LowtideTorch)
  set_target_properties(lowtide-caching-allocator PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()

target_sources(lowtide-unit-tests PRIVATE DriverTest.cpp ../Runtime/Cuda/LinkTest.cpp)
target_compile_definitions(lowtide-unit-tests PRIVATE
  LOWTIDE_EMULATOR="$<TARGET_FILE:lowtide-emulator>")
target_link_libraries(lowtide-unit-tests PRIVATE lowtide-emulator)
