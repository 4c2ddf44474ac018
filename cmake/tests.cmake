enable_testing()
include(GoogleTest)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/*_test.cpp tests/support/*.cpp)
file(GLOB fuzz_sources CONFIGURE_DEPENDS tests/fuzz/*target*.cpp tests/support/scratch_folder.cpp)
list(REMOVE_ITEM test_sources ${fuzz_sources})
add_library(matmill_fuzz_targets OBJECT ${fuzz_sources})
target_include_directories(matmill_fuzz_targets PUBLIC tests)
target_compile_options(matmill_fuzz_targets PRIVATE $<$<CONFIG:Release>:-O0>)
target_link_libraries(matmill_fuzz_targets PUBLIC matmill_settings)

# Needs Clang; see scripts/fuzz.
add_executable(matmill_fuzz EXCLUDE_FROM_ALL tests/fuzz/entry.cpp)
target_link_options(matmill_fuzz PRIVATE -fsanitize=fuzzer)
target_link_libraries(matmill_fuzz PRIVATE matmill_fuzz_targets matmill_internal)

list(FILTER test_sources EXCLUDE REGEX "/tests/driver/[^/]*$")
add_executable(matmill_tests ${test_sources})
set_property(SOURCE tests/support/shared_data.cpp PROPERTY COMPILE_DEFINITIONS MATMILL_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_include_directories(matmill_tests PRIVATE tests)
# Optimising a test costs more time than it saves, unless it runs kernels in the emulator.
target_compile_options(matmill_tests PRIVATE $<$<CONFIG:Release>:-O0>)
foreach(source IN LISTS test_sources)
  file(STRINGS ${source} emulates REGEX "simt_emulator.hpp|mirrors.hpp")
  if(emulates)
    set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
  endif()
endforeach()
target_link_libraries(matmill_tests PRIVATE matmill_fuzz_targets matmill_internal GTest::gmock GTest::gtest_main rapidcheck)
gtest_discover_tests(matmill_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                     PROPERTIES ENVIRONMENT MATMILL_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)

# A process loads one driver, so the tests on the fake one are a program of their own, away from any shipped kernels.
file(GLOB fake_sources CONFIGURE_DEPENDS tests/driver/fake/*.cpp)
add_library(matmill_fake_cuda SHARED ${fake_sources})
target_include_directories(matmill_fake_cuda PUBLIC tests)
target_link_libraries(matmill_fake_cuda PRIVATE matmill_settings)
file(GLOB driver_test_sources CONFIGURE_DEPENDS tests/driver/*_test.cpp)
add_executable(matmill_driver_tests ${driver_test_sources} tests/support/scratch_folder.cpp)
target_link_libraries(matmill_driver_tests PRIVATE matmill_internal matmill_fake_cuda GTest::gmock)
target_compile_options(matmill_fake_cuda PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_options(matmill_driver_tests PRIVATE $<$<CONFIG:Release>:-O0>)
set_target_properties(matmill_fake_cuda PROPERTIES CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY driver-tests)
set_target_properties(matmill_driver_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY driver-tests)
gtest_discover_tests(matmill_driver_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)

add_test(NAME Install.ExamplesBuildAndRunAgainstTheInstalledPackage
         COMMAND ${PROJECT_SOURCE_DIR}/tests/install/check_install.sh ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR})
