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

# Type stubs come from importing a module, so only one that runs on any processor can yield them.
function(write_stubs name)
  add_custom_command(
    TARGET ${name} POST_BUILD
    COMMAND "${Python_EXECUTABLE}" "${NANOBIND_PACKAGE}/stubgen.py" --quiet --recursive
            --import $<TARGET_FILE_DIR:${name}> --module ${name} --output-dir stubs)
endfunction()

# One module for each instruction set; a process imports only one of them, and so has one thread
# pool. Separate libraries keep the linker from sharing an inline function between two sets.
function(cpu_module level)
  native_module(cpu_${level} kernels/cpu/module.cpp kernels/cpu/kernels.cpp
                kernels/cpu/core/blas.cpp kernels/cpu/tiles/cosine.cpp kernels/cpu/tiles/coupling.cpp
                kernels/cpu/tiles/affine.cpp kernels/cpu/tiles/rounded.cpp kernels/cpu/tiles/votes.cpp
                kernels/cpu/linear/linear.cpp kernels/cpu/lssvm/matvec.cpp kernels/text/rows.cpp)
  target_compile_options(cpu_${level} PRIVATE ${ARGN})
  install(DIRECTORY ${CMAKE_BINARY_DIR}/stubs/cpu_baseline/ DESTINATION gpusvm_native/cpu_${level}
          PATTERN __init__.pyi EXCLUDE) # it would import the parts from outside the package
endfunction()

native_module(processor kernels/cpu/core/processor.cpp)
write_stubs(processor)
install(FILES ${CMAKE_BINARY_DIR}/stubs/processor.pyi DESTINATION gpusvm_native)

cpu_module(baseline)
write_stubs(cpu_baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  cpu_module(avx2 -mavx2 -mfma)
  cpu_module(avx512 -mavx512f -mavx512cd -mavx512dq -mavx512bw -mavx512vl -mfma
             -mprefer-vector-width=512)
endif()
# Numbers must be read and written alike under every instruction set.
set_source_files_properties(kernels/text/rows.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

install(FILES gpusvm/py.typed DESTINATION gpusvm_native)
install(DIRECTORY kernels/common kernels/cuda DESTINATION gpusvm_native)
