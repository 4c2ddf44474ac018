include(CMakePackageConfigHelpers)

# The C++ structs grow between minor versions, so programs are compiled again, but from the same source.
set_target_properties(matmill PROPERTIES VERSION ${PROJECT_VERSION}
                                         SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
install(TARGETS matmill EXPORT matmill)
install(TARGETS matmill_command)
install(DIRECTORY include/matmill TYPE INCLUDE)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/matmill)
install(EXPORT matmill NAMESPACE matmill:: FILE matmillConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(matmillConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/matmillConfigVersion.cmake DESTINATION ${package_dir})
