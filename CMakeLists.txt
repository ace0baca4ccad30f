cmake_minimum_required(VERSION 3.19)
if(CMAKE_GENERATOR MATCHES "^Visual Studio" AND NOT CMAKE_GENERATOR_TOOLSET)
  set(CMAKE_GENERATOR_TOOLSET ClangCL)
endif()
project(gpusvm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

set(GPUSVM_LEVELS native CACHE STRING
    "Instruction sets to build: native (this processor's best), all, or some of baseline,avx2,avx512")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

function(python_package_dir name variable)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  file(TO_CMAKE_PATH "${dir}" dir)
  set(${variable} "${dir}" PARENT_SCOPE)
endfunction()
python_package_dir(nanobind NANOBIND_PACKAGE)
python_package_dir(pythran XSIMD_INCLUDE)
find_package(nanobind CONFIG REQUIRED PATHS "${NANOBIND_PACKAGE}/cmake"
             NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)

# --- The compiler's options ---

if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  message(FATAL_ERROR "gpusvm uses vector extensions that MSVC's cl lacks. Add 'C++ Clang tools for "
                      "Windows' in the Visual Studio Installer, and set CXX=clang-cl.")
endif()

# -fopenmp-simd only vectorises the loops that ask for it, and needs no library.
set(COMMON_FLAGS -fno-math-errno -ffp-contract=fast -fopenmp-simd)
set(EXACT_FLAGS -ffp-contract=off)
set(FLAGS_avx2 -mavx2 -mfma)
set(FLAGS_avx512 -mavx512f -mavx512cd -mavx512dq -mavx512bw -mavx512vl -mfma
                 -mprefer-vector-width=512)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND COMMON_FLAGS -fno-inline-functions) # but for those marked inline: a shorter build
endif()
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  list(APPEND COMMON_FLAGS -Wno-psabi) # pages of notes on GCC 10's calling convention
endif()
if(MSVC) # clang-cl
  foreach(flags COMMON_FLAGS EXACT_FLAGS FLAGS_avx2 FLAGS_avx512)
    list(TRANSFORM ${flags} PREPEND /clang:)
  endforeach()
  # Precompile no header here: an exception thrown in one is copied bytewise, and freed twice.
  # Without this, a mutex crashes if another package has loaded an older msvcp140.dll.
  add_compile_definitions(_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
elseif(MINGW)
  add_link_options(-static) # Python does not look for the compiler's libraries on the PATH
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC spills wide vectors to Windows' stack as if it were aligned for them (its bug 54412).
    list(APPEND COMMON_FLAGS -Wa,-muse-unaligned-vector-move)
  endif()
endif()

# --- The instruction sets ---

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGET_IS_X86_64)
set(known_levels baseline)
if(TARGET_IS_X86_64)
  list(APPEND known_levels avx2 avx512)
endif()

set(running_levels "")
if(NOT CMAKE_CROSSCOMPILING)
  try_run(probe_status probe_compiled "${CMAKE_BINARY_DIR}/probe"
          "${CMAKE_SOURCE_DIR}/kernels/cpu/core/print_levels.cpp"
          CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${XSIMD_INCLUDE}" RUN_OUTPUT_VARIABLE printed)
  if(probe_compiled AND probe_status EQUAL 0)
    string(REGEX MATCHALL "[a-z0-9]+" running_levels "${printed}")
  endif()
endif()

if(GPUSVM_LEVELS STREQUAL "native" AND running_levels)
  list(GET running_levels -1 levels)
elseif(GPUSVM_LEVELS MATCHES "^(native|all)$")
  set(levels ${known_levels})
else()
  string(REPLACE "," ";" levels "${GPUSVM_LEVELS}")
  set(unknown ${levels})
  list(REMOVE_ITEM unknown ${known_levels})
  if(unknown OR NOT levels)
    list(JOIN known_levels "," known)
    message(FATAL_ERROR "GPUSVM_LEVELS is '${GPUSVM_LEVELS}'. Use native, all, or some of ${known}.")
  endif()
endif()
message(STATUS "Building gpusvm for: ${levels}")

# --- The modules ---

# A stable-ABI wheel leaves the part of nanobind that depends on Python's version to a package.
if(SKBUILD_SABI_VERSION)
  set(NANOBIND_MODE BACKEND_MODULE nanobind_backend)
else()
  set(NANOBIND_MODE NB_DOMAIN gpusvm)
endif()

# Everything built lands in a package of its own, gpusvm_native, so that a checkout on the import
# path, which hides an installed gpusvm, still finds it.
function(native_module name)
  nanobind_add_module(${name} NOMINSIZE ${NANOBIND_MODE} ${ARGN})
  target_include_directories(${name} PRIVATE kernels)
  target_include_directories(${name} SYSTEM PRIVATE "${XSIMD_INCLUDE}")
  target_compile_definitions(${name} PRIVATE MODULE_NAME=${name})
  target_compile_options(${name} PRIVATE ${COMMON_FLAGS})
  install(TARGETS ${name} LIBRARY DESTINATION gpusvm_native)
endfunction()

native_module(processor kernels/cpu/core/processor.cpp)
if(TARGET nanobind-static)
  set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()

# These are compiled as one, since the headers that they share take longer than they do.
set(small_parts core/blas.cpp lssvm/matvec.cpp tiles/affine.cpp tiles/cosine.cpp tiles/coupling.cpp
                tiles/rounded.cpp tiles/votes.cpp module.cpp)
list(TRANSFORM small_parts PREPEND kernels/cpu/)
set_source_files_properties(${small_parts} PROPERTIES UNITY_GROUP small)
# Numbers must be read and written alike under every instruction set.
set_source_files_properties(kernels/text/rows.cpp PROPERTIES COMPILE_OPTIONS ${EXACT_FLAGS})

# One module for each instruction set; a process imports only one of them, and so has one thread
# pool. Separate libraries keep the linker from sharing an inline function between two sets.
foreach(level IN LISTS levels)
  native_module(cpu_${level} kernels/cpu/kernels.cpp kernels/cpu/linear/linear.cpp ${small_parts}
                kernels/text/rows.cpp)
  set_target_properties(cpu_${level} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_compile_options(cpu_${level} PRIVATE ${FLAGS_${level}})
endforeach()

install(DIRECTORY kernels/common kernels/cuda DESTINATION gpusvm_native)

# --- Type stubs ---

function(write_stubs name)
  add_custom_command(
    TARGET ${name} POST_BUILD
    COMMAND "${Python_EXECUTABLE}" "${NANOBIND_PACKAGE}/stubgen.py" --quiet --recursive
            --import $<TARGET_FILE_DIR:${name}> --module ${name} --output-dir stubs)
endfunction()

# They come from importing a module, so a build for another processor has none.
list(GET levels 0 described)
if(described IN_LIST running_levels)
  write_stubs(processor)
  write_stubs(cpu_${described})
  install(FILES gpusvm/py.typed "${CMAKE_BINARY_DIR}/stubs/processor.pyi" DESTINATION gpusvm_native)
  foreach(level IN LISTS levels)
    install(DIRECTORY "${CMAKE_BINARY_DIR}/stubs/cpu_${described}/"
            DESTINATION gpusvm_native/cpu_${level}
            PATTERN __init__.pyi EXCLUDE) # it would import the parts from outside the package
  endforeach()
endif()
