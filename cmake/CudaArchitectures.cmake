# awq_cuda_architectures(OUT NVCC_VERSION REQUEST) turns REQUEST, written as TORCH_CUDA_ARCH_LIST is, into a value for
# CMAKE_CUDA_ARCHITECTURES. An empty request means every supported card that this nvcc knows.
#
#   8.6, sm_86     machine code             86-real
#   8.6+PTX        machine code and PTX     86-real 86-virtual
#   compute_86     PTX alone                86-virtual
#   9.0+PTX        Hopper is always 90a     90a-real 90-virtual
#   Ampere         a family                 80-real 86-real 86-virtual

function(awq_cuda_architectures out nvcc_version request)
  set(oldest_supported 75)
  set(first_blackwell 100)
  set(family_turing 7.5+ptx)
  set(family_ampere 8.0 8.6+ptx)
  set(family_ada 8.9+ptx)
  set(family_hopper 9.0+ptx)
  set(family_blackwell 10.0+ptx 12.0)  # The PTX of 10.0 also serves 11.0, which that of 12.0 would not.

  string(TOLOWER "${request}" entries)
  string(REGEX MATCHALL "[^ \t\r\n,;\"']+" entries "${entries}")
  if(entries STREQUAL "" OR entries STREQUAL "all")
    set(entries 7.5 8.0 8.6)  # Ada runs 8.6's code, and the kernels use nothing that it adds.
    if(nvcc_version VERSION_LESS 12.8)
      list(APPEND entries hopper)
    else()
      list(APPEND entries 9.0 blackwell)
    endif()
  endif()
  foreach(family turing ampere ada hopper blackwell)
    list(TRANSFORM entries REPLACE "^${family}(\\+ptx)?$" "${family_${family}}")
  endforeach()

  set(real "")
  set(virtual "")
  foreach(entry IN LISTS entries)
    if(NOT entry MATCHES "^(sm_|compute_)?([1-9][0-9]?)\\.?([0-9])([af]?)(\\+ptx)?$")
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST has '${entry}'. Write entries such as 8.6, 9.0+PTX, compute_80 or Ada.")
    endif()
    set(kind "${CMAKE_MATCH_1}")
    set(number "${CMAKE_MATCH_2}${CMAKE_MATCH_3}")
    set(suffix "${CMAKE_MATCH_4}")
    set(with_ptx "${CMAKE_MATCH_5}")

    # Container images export torch's own long list, so a card that is too old is no reason to stop.
    if(number LESS oldest_supported)
      message(WARNING "TORCH_CUDA_ARCH_LIST has ${entry}, which is left out: awq needs 7.5 or later.")
      continue()
    endif()
    if(number GREATER_EQUAL first_blackwell AND nvcc_version VERSION_LESS 12.8)
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST has ${entry}, which needs CUDA 12.8, and nvcc is ${nvcc_version}. "
                          "Use a newer toolkit, or ask for 9.0+PTX, which the driver compiles for later cards.")
    endif()
    if(number EQUAL 90)
      set(suffix a)  # The Hopper kernels use wgmma, which plain sm_90 lacks.
    endif()

    if(NOT kind STREQUAL "compute_")
      list(APPEND real ${number}${suffix}-real)
    endif()
    if(kind STREQUAL "compute_" OR with_ptx)
      list(APPEND virtual ${number}-virtual)  # Never with a suffix: such PTX would not run on later cards.
    endif()
  endforeach()

  list(SORT real COMPARE NATURAL)
  list(SORT virtual COMPARE NATURAL)
  set(architectures ${real} ${virtual})
  if(NOT architectures)
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST is '${request}', and awq needs 7.5 or later. "
                        "Add such a card, or set AWQ_CUDA=0 to build for the CPU alone.")
  endif()
  list(REMOVE_DUPLICATES architectures)
  set(${out} "${architectures}" PARENT_SCOPE)
endfunction()
