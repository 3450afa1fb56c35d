cmake_minimum_required(VERSION 3.18...4.0)
project(layernorm LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(dlpack_bridge CONFIG REQUIRED)

nanobind_add_module(kernels NOMINSIZE kernels.cpp)
target_link_libraries(kernels PRIVATE dlpack_bridge::dlpack_bridge)
install(TARGETS kernels LIBRARY DESTINATION layernorm)
