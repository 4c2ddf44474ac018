# The Python wheel: the library, the command and the compiled default kernels, side by side in matmill/native.
# The C++ runtime is linked in and hidden, so that the wheel cannot clash with the one that PyTorch loads.
target_link_options(matmill PRIVATE -static-libstdc++ -static-libgcc)
target_link_options(matmill_command PRIVATE -static-libstdc++ -static-libgcc)
set_target_properties(matmill_shipped_kernels PROPERTIES EXCLUDE_FROM_ALL OFF)

install(TARGETS matmill matmill_command DESTINATION matmill/native)
# Some compilers, such as conda's, add a search path of the machine that builds.
foreach(name libmatmill.so matmill)
  install(CODE "file(RPATH_REMOVE FILE \"\${CMAKE_INSTALL_PREFIX}/matmill/native/${name}\")")
endforeach()
install(DIRECTORY ${shipped_kernels_dir} DESTINATION matmill/native)
install(FILES python/_matmill_command.py python/_matmill_sglang.py python/_matmill_vllm.py DESTINATION .)
