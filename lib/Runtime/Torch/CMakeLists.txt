file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util; print(importlib.util.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT torch_dir AND SKBUILD)
  message(STATUS "There is no PyTorch, so the wheel has only the source of the extension")
  return()
elseif(NOT torch_dir)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no PyTorch; or set LOWTIDE_BUILD_BRIDGE=OFF")
endif()

add_library(LowtideTorch INTERFACE)
target_include_directories(LowtideTorch SYSTEM INTERFACE ${torch_dir}/include)
target_link_directories(LowtideTorch INTERFACE ${torch_dir}/lib)
target_link_libraries(LowtideTorch INTERFACE c10)

Python_add_library(_runtime MODULE WITH_SOABI
  Autograd.cpp Batches.cpp Embeddings.cpp Fingerprints.cpp FusedAttention.cpp Gauge.cpp Hooks.cpp
  Loop.cpp Meter.cpp Module.cpp OneDnn.cpp PausedCall.cpp Pinned.cpp Products.cpp SavedState.cpp
  Segments.cpp Spill.cpp Tensors.cpp TorchHost.cpp Unsaved.cpp)
target_link_libraries(_runtime PRIVATE
  LowtidePlanning LowtideRuntime LowtideTorch torch_cpu torch_python)
target_precompile_headers(_runtime PRIVATE
  <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h> <torch/csrc/autograd/function.h>)
set_target_properties(_runtime PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# PyTorch's C++ interface changes with each release, so the package checks this before it loads.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.metadata as m; print(m.version('torch'))"
  OUTPUT_FILE ${PROJECT_BINARY_DIR}/bin/torch-version COMMAND_ERROR_IS_FATAL ANY)
if(SKBUILD)
  install(TARGETS _runtime LIBRARY DESTINATION lowtide/bin)
  install(FILES ${PROJECT_BINARY_DIR}/bin/torch-version DESTINATION lowtide/bin)
endif()
