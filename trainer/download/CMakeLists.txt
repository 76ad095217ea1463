include(CheckCXXSymbolExists)

# A libcurl that was unpacked or bundled may lack libraries of its own, so finding it is not enough.
find_package(CURL 7.77 QUIET)
find_package(OpenSSL QUIET COMPONENTS Crypto)
if(CURL_FOUND AND OpenSSL_FOUND)
  set(network_libraries CURL::libcurl OpenSSL::Crypto)
  set(CMAKE_REQUIRED_LIBRARIES ${network_libraries})
  check_cxx_symbol_exists(curl_easy_init curl/curl.h BRAID_CURL_LINKS)
endif()

if(network_libraries AND BRAID_CURL_LINKS)
  set(network_sources blob.cpp download.cpp http.cpp lock.cpp repository.cpp retry.cpp)
else()
  message(${missing_feature}
          "This braid will download no models, and only read the Hugging Face cache. Downloads need libcurl 7.77 or later "
          "and OpenSSL, which on Debian are libcurl4-openssl-dev and libssl-dev. -DBRAID_REQUIRE_ALL=OFF does without.")
  unset(BRAID_CURL_LINKS CACHE)
  unset(network_libraries)
  set(network_sources absent.cpp)
endif()

braid_library(download NO_TORCH SOURCES answers.cpp cache.cpp environment.cpp fetch.cpp selection.cpp ${network_sources}
              DEPENDS braid_tokenizer PRIVATE ${network_libraries})
