cmake_minimum_required(VERSION 3.18...4.0)
project(blend LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(dlpack_bridge CONFIG REQUIRED)

nanobind_add_module(blend NOMINSIZE blend.cpp)
target_link_libraries(blend PRIVATE dlpack_bridge::dlpack_bridge)
install(TARGETS blend LIBRARY DESTINATION .)
