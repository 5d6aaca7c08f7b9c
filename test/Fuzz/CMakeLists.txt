# Each compiles its reader again, with the coverage that guides libFuzzer.

find_package(LLVM 22.1 REQUIRED CONFIG HINTS /usr/lib/llvm-22)
set(runtime ${PROJECT_SOURCE_DIR}/lib/Runtime)
set(pack ${PROJECT_SOURCE_DIR}/tools/lowtide-pack)

add_executable(fuzz-program ProgramFuzzer.cpp
  ${runtime}/Binding.cpp ${runtime}/Uses.cpp
  ${runtime}/Format/ProgramChecker.cpp ${runtime}/Format/ProgramFile.cpp)
target_link_libraries(fuzz-program PRIVATE LowtideSupport)

add_executable(fuzz-csv CsvFuzzer.cpp ${pack}/BufferTable.cpp ${pack}/Csv.cpp)
target_include_directories(fuzz-csv SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
target_link_libraries(fuzz-csv PRIVATE LowtidePlanning LLVM)

foreach(fuzzer fuzz-program fuzz-csv)
  target_compile_options(${fuzzer} PRIVATE -fsanitize=fuzzer)
  target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer)
endforeach()
