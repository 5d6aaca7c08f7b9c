add_executable(lowtide-opt lowtide-opt/lowtide-opt.cpp)
target_link_libraries(lowtide-opt PRIVATE LowtideConversion LowtideTransforms)

add_executable(lowtide-compile lowtide-compile/lowtide-compile.cpp)
target_link_libraries(lowtide-compile PRIVATE LowtideTarget LowtideTransforms)

install(TARGETS lowtide-opt lowtide-compile RUNTIME DESTINATION lowtide/bin)
