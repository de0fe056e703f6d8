# What `find_package(moesaic)` finds after `cmake --install`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

target_include_directories(moesaic PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(moesaic PUBLIC cxx_std_20)
set_target_properties(moesaic PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/moesaic)
install(TARGETS moesaic EXPORT moesaic)
install(DIRECTORY include/moesaic TYPE INCLUDE)
install(EXPORT moesaic NAMESPACE moesaic:: FILE moesaicConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(moesaicConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/moesaicConfigVersion.cmake DESTINATION ${package_dir})
