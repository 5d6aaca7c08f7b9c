# lowtide-compile with LLVM and MLIR linked in, for machines that have neither. Debian's static
# targets name libLLVM.so as a dependency, so this lists the archives themselves.

add_executable(lowtide-compile-static EXCLUDE_FROM_ALL $<TARGET_OBJECTS:lowtide-compile>)
set(own_libraries Target Transforms Conversion Analysis Dialect Planning Runtime Support)
list(TRANSFORM own_libraries REPLACE ".+" "$<TARGET_FILE:Lowtide\\0>")
file(GLOB archives ${LLVM_LIBRARY_DIR}/libMLIR*.a ${LLVM_LIBRARY_DIR}/libLLVM*.a)
add_dependencies(lowtide-compile-static lowtide-compile)
target_link_libraries(lowtide-compile-static PRIVATE
  -Wl,--start-group ${own_libraries} ${archives} -Wl,--end-group -l:libz.a -l:libzstd.so.1)
target_link_options(lowtide-compile-static PRIVATE
  -static-libstdc++ -static-libgcc -Wl,--gc-sections,--as-needed,--strip-all)
set_target_properties(lowtide-compile-static PROPERTIES LINKER_LANGUAGE CXX)
