cmake_minimum_required(VERSION 3.22)
project(matmill VERSION 0.2.0 LANGUAGES C CXX
        DESCRIPTION "Matrix multiplications for large language models")

option(MATMILL_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
set(MATMILL_SHIPPED_KERNELS all CACHE STRING "Which kernels a package carries compiled: all or default")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(GNUInstallDirs)
include(cmake/cuda_headers.cmake)
include(cmake/dependencies.cmake)

# The quantizers give the same bits as the GPU only if no multiply and add are fused behind their back.
add_compile_options(-Wall -Wextra -Wswitch-enum -ffp-contract=off)

set(generated_dir ${PROJECT_BINARY_DIR}/generated)
configure_file(src/core/version.hpp.in ${generated_dir}/core/version.hpp)
include(cmake/kernel_text.cmake)
include(cmake/report_page.cmake)

add_library(matmill_settings INTERFACE)
target_include_directories(matmill_settings INTERFACE include src ${generated_dir})
target_include_directories(matmill_settings SYSTEM INTERFACE ${cuda_include_dir} ${dependency_include_dirs})
target_link_libraries(matmill_settings INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB_RECURSE command_sources CONFIGURE_DEPENDS src/checkpoint/write/*.cpp src/cli/*.cpp src/measure/*.cpp
     src/report/*.cpp)
list(REMOVE_ITEM library_sources ${command_sources})
list(FILTER command_sources EXCLUDE REGEX "/src/cli/main\\.cpp$")
add_library(matmill_objects OBJECT ${library_sources} ${embedded_headers_source})
target_link_libraries(matmill_objects PRIVATE matmill_settings)
# The CPU's inner loops are several times slower below -O3, or where comparisons are assumed to trap.
set_property(SOURCE src/backends/cpu/panel_product.cpp src/quantize/cpu/decode.cpp src/quantize/cpu/quantize.cpp
             PROPERTY COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O3> -fno-trapping-math)

# Speed does not matter in these, and for size they compile in two thirds of the time, to half of the code.
file(GLOB_RECURSE cold_sources src/cli/*.cpp src/measure/cases/*.cpp src/measure/tune/*.cpp src/report/*.cpp)
set_property(SOURCE ${cold_sources} PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)

# The public library.
add_library(matmill SHARED $<TARGET_OBJECTS:matmill_objects>)
add_library(matmill::matmill ALIAS matmill)
target_include_directories(matmill INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                             $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(matmill INTERFACE cxx_std_20)
target_link_libraries(matmill PRIVATE matmill_settings)
target_link_options(matmill PRIVATE LINKER:--no-undefined LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)

# Everything, with nothing hidden. The command and the tests link it statically, so each runs when copied alone.
add_library(matmill_internal STATIC $<TARGET_OBJECTS:matmill_objects> ${command_sources})
target_link_libraries(matmill_internal PUBLIC matmill_settings)

add_executable(matmill_command src/cli/main.cpp)
set_target_properties(matmill_command PROPERTIES OUTPUT_NAME matmill)
target_link_libraries(matmill_command PRIVATE matmill_internal)

# Kernels, compiled, where the library and the command look for them first.
set(shipped_kernels_dir ${PROJECT_BINARY_DIR}/matmill-kernels)
add_executable(matmill_ship_kernels EXCLUDE_FROM_ALL tools/ship_kernels.cpp $<TARGET_OBJECTS:matmill_objects>)
target_link_libraries(matmill_ship_kernels PRIVATE matmill_settings)
add_custom_target(matmill_shipped_kernels
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${shipped_kernels_dir}
  COMMAND matmill_ship_kernels ${shipped_kernels_dir} ${MATMILL_SHIPPED_KERNELS}
  COMMENT "Compiling the kernels that ship" VERBATIM)

if(SKBUILD)
  include(cmake/wheel.cmake)
else()
  include(cmake/install.cmake)
endif()
if(MATMILL_BUILD_TESTS)
  include(cmake/tests.cmake)
endif()
