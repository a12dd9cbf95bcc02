# A project of its own, built against an installed Tandem:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=<prefix>
cmake_minimum_required(VERSION 3.22)
project(tandem_examples LANGUAGES CXX)

find_package(tandem REQUIRED)
enable_testing()

foreach(example IN ITEMS linear_regression train_mlp fit recipe tape_loop custom_op print_graph
    simulate study)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE tandem::tandem)
  add_test(NAME ${example} COMMAND ${example})
endforeach()

target_link_libraries(study PRIVATE tandem::study)
target_link_libraries(recipe PRIVATE tandem::data)

add_executable(classify classify.cpp)
target_link_libraries(classify PRIVATE tandem::data)
add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE tandem::tandem)
add_executable(complete complete.cpp)
target_link_libraries(complete PRIVATE tandem::data)
