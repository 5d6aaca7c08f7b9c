# The dry GPU is built with the tests, and never installed. It has the driver's name, so that
# whatever opens libcuda.so.1 finds it loaded. tools/dry-gpu preloads it.

add_custom_command(OUTPUT Stubs.c
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/write_stubs.py Stubs.c
  DEPENDS write_stubs.py ${PROJECT_BINARY_DIR}/bin/torch-version)

add_library(lowtide-dry-gpu SHARED
  ../Emulator/Driver.cpp Device.cpp Libraries.cpp Runtime.cpp Triton.cpp VirtualMemory.cpp
  Stubs.c)
target_include_directories(lowtide-dry-gpu SYSTEM PRIVATE
  ${LOWTIDE_CUDA_INCLUDE_DIR} ${Python_SITELIB}/nvidia/cudnn/include)
target_link_libraries(lowtide-dry-gpu PRIVATE ${CMAKE_DL_LIBS})
target_link_options(lowtide-dry-gpu PRIVATE -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic)
set_target_properties(lowtide-dry-gpu PROPERTIES
  NO_SONAME ON LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# Triton links against a file of that name.
file(CREATE_LINK ${PROJECT_BINARY_DIR}/bin/liblowtide-dry-gpu.so
  ${CMAKE_CURRENT_BINARY_DIR}/libcuda.so.1 SYMBOLIC)
