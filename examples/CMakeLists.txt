cmake_minimum_required(VERSION 3.22)
project(matmill_examples LANGUAGES C CXX)

find_package(matmill 0.2 REQUIRED)

add_executable(linear_c linear.c)
target_link_libraries(linear_c PRIVATE matmill::matmill)

add_executable(quantized_linear quantized_linear.cpp)
target_link_libraries(quantized_linear PRIVATE matmill::matmill)
