target_sources(lowtide-unit-tests PRIVATE
  ArenaTest.cpp
  PackingTest.cpp)

if(TARGET LowtideBufferTable)
  target_sources(lowtide-unit-tests PRIVATE BufferTableTest.cpp)
  target_link_libraries(lowtide-unit-tests PRIVATE LowtideBufferTable)
endif()
