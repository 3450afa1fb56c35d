# Defines the header-only target dlpack_bridge::dlpack_bridge, and dlpack_bridge_INCLUDE_DIR.
get_filename_component(dlpack_bridge_INCLUDE_DIR "${CMAKE_CURRENT_LIST_DIR}/../include" ABSOLUTE)
if(NOT IS_DIRECTORY "${dlpack_bridge_INCLUDE_DIR}")
  # A source checkout keeps the headers beside the package.
  get_filename_component(dlpack_bridge_INCLUDE_DIR "${CMAKE_CURRENT_LIST_DIR}/../../include" ABSOLUTE)
endif()

if(NOT TARGET dlpack_bridge::dlpack_bridge)
  add_library(dlpack_bridge::dlpack_bridge INTERFACE IMPORTED)
  set_target_properties(dlpack_bridge::dlpack_bridge PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${dlpack_bridge_INCLUDE_DIR}")
  if(CMAKE_CXX_COMPILER_LOADED)
    set_target_properties(dlpack_bridge::dlpack_bridge PROPERTIES
      INTERFACE_COMPILE_FEATURES cxx_std_17)
  endif()
endif()
