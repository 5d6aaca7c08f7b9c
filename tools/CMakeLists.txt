add_executable(lowtide-opt lowtide-opt/lowtide-opt.cpp)
target_link_libraries(lowtide-opt PRIVATE LowtideConversion LowtideTransforms)

add_executable(lowtide-compile lowtide-compile/lowtide-compile.cpp)
target_link_libraries(lowtide-compile PRIVATE LowtideTarget LowtideTransforms)

add_executable(lowtide-pack
  lowtide-pack/BufferTable.cpp
  lowtide-pack/Csv.cpp
  lowtide-pack/lowtide-pack.cpp)
target_include_directories(lowtide-pack SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
target_link_libraries(lowtide-pack PRIVATE LowtidePlanning LLVM)

install(TARGETS lowtide-opt lowtide-compile lowtide-pack RUNTIME DESTINATION lowtide/bin)
