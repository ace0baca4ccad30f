cmake_minimum_required(VERSION 3.19)
project(gpusvm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP)

function(python_package_dir name variable)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${dir}" PARENT_SCOPE)
endfunction()
python_package_dir(nanobind NANOBIND_PACKAGE)
python_package_dir(pythran XSIMD_INCLUDE)
find_package(nanobind CONFIG REQUIRED PATHS "${NANOBIND_PACKAGE}/cmake" NO_DEFAULT_PATH)

# Everything built lands in a package of its own, gpusvm_native, so that a checkout on the import
# path, which hides an installed gpusvm, still finds it.
function(native_module name)
  nanobind_add_module(${name} NOMINSIZE NB_DOMAIN gpusvm ${ARGN})
  target_include_directories(${name} PRIVATE kernels)
  target_include_directories(${name} SYSTEM PRIVATE "${XSIMD_INCLUDE}")
  target_compile_definitions(${name} PRIVATE MODULE_NAME=${name})
  target_compile_options(${name} PRIVATE -fno-math-errno -ffp-contract=fast)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION gpusvm_native)
endfunction()

# A module that runs on any processor, with the type stub that importing it yields.
function(portable_module name)
  native_module(${name} ${ARGN})
  nanobind_add_stub(${name}_stub MODULE ${name} OUTPUT ${name}.pyi
                    PYTHON_PATH $<TARGET_FILE_DIR:${name}> DEPENDS ${name})
  install(FILES ${CMAKE_BINARY_DIR}/${name}.pyi DESTINATION gpusvm_native)
endfunction()

function(wider_module name level flags)
  native_module(${name}_${level} ${ARGN})
  target_compile_options(${name}_${level} PRIVATE ${flags})
  install(FILES ${CMAKE_BINARY_DIR}/${name}_baseline.pyi DESTINATION gpusvm_native
          RENAME ${name}_${level}.pyi)
endfunction()

# One module per instruction set, chosen at import. Separate libraries keep the linker from
# sharing an inline function between two sets.
function(simd_modules name)
  portable_module(${name}_baseline ${ARGN})
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(avx512 -mavx512f -mavx512cd -mavx512dq -mavx512bw -mavx512vl -mprefer-vector-width=512)
    wider_module(${name} avx2 "-mavx2;-mfma" ${ARGN})
    wider_module(${name} avx512 "${avx512};-mfma" ${ARGN})
  endif()
endfunction()

portable_module(processor kernels/cpu/core/processor.cpp)
portable_module(rows kernels/text/rows.cpp)
simd_modules(kernels kernels/cpu/kernels.cpp)
simd_modules(cosine kernels/cpu/tiles/cosine.cpp)
simd_modules(coupling kernels/cpu/tiles/coupling.cpp)
simd_modules(linear kernels/cpu/linear/linear.cpp)
simd_modules(matvec kernels/cpu/lssvm/matvec.cpp)

install(FILES gpusvm/py.typed DESTINATION gpusvm_native)
install(DIRECTORY kernels/common kernels/cuda DESTINATION gpusvm_native)
