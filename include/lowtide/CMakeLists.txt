include_directories(${MLIR_INCLUDE_DIRS})
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/Dialect ${CMAKE_CURRENT_BINARY_DIR}/Transforms
     ${CMAKE_CURRENT_BINARY_DIR}/Conversion)

set(LLVM_TARGET_DEFINITIONS Dialect/TideOps.td)
mlir_tablegen(Dialect/TideOps.h.inc -gen-op-decls)
mlir_tablegen(Dialect/TideOps.cpp.inc -gen-op-defs)

set(LLVM_TARGET_DEFINITIONS Dialect/TideBase.td)
mlir_tablegen(Dialect/TideDialect.h.inc -gen-dialect-decls)
mlir_tablegen(Dialect/TideDialect.cpp.inc -gen-dialect-defs)
mlir_tablegen(Dialect/TideEnums.h.inc -gen-enum-decls)
mlir_tablegen(Dialect/TideEnums.cpp.inc -gen-enum-defs)
mlir_tablegen(Dialect/TideInterfaces.h.inc -gen-op-interface-decls)
mlir_tablegen(Dialect/TideInterfaces.cpp.inc -gen-op-interface-defs)
mlir_tablegen(Dialect/TideAttributes.h.inc -gen-attrdef-decls)
mlir_tablegen(Dialect/TideAttributes.cpp.inc -gen-attrdef-defs)
mlir_tablegen(Dialect/TideTypes.h.inc -gen-typedef-decls)
mlir_tablegen(Dialect/TideTypes.cpp.inc -gen-typedef-defs)

set(LLVM_TARGET_DEFINITIONS Transforms/Passes.td)
mlir_tablegen(Transforms/Passes.h.inc -gen-pass-decls -name Transforms)

set(LLVM_TARGET_DEFINITIONS Conversion/Passes.td)
mlir_tablegen(Conversion/Passes.h.inc -gen-pass-decls -name Conversion)

add_public_tablegen_target(LowtideGenerated)
