#Sets `flag` to nvcc's -gencode for a value of TORCH_CUDA_ARCH_LIST, or `error` to what is wrong with it.
# `supported` lists nvcc's architectures, as in 75;80;90. Others are left out.
#
#The kernels use no instruction that is particular to an architecture.So one PTX, of the oldest, serves all:
#the slow half of the compiler runs once, and suffixes such as 9.0a change nothing.
function(architecture_flag arch_list supported flag error)
#Code for x.0 runs on every x.y, so this covers Volta to Blackwell.
    set(usual 7.0 7.5 8.0 9.0 10.0 12.0 + PTX) set(named_All ${usual}) set(named_Common ${
        usual}) set(named_Kepler 3.5 +
                    PTX) set(named_Kepler + Tesla 3.7) set(named_Maxwell 5.0 5.2 +
                                                           PTX) set(named_Maxwell +
                                                                    Tegra 5.3) set(named_Pascal 6.0 6.1 + PTX)
        set(named_Volta 7.0 + PTX) set(named_Volta + Tegra 7.2) set(named_Turing 7.5 + PTX) set(
            named_Ampere 8.0 8.6 +
            PTX) set(named_Ampere + Tegra 8.7) set(named_Ada 8.9 +
                                                   PTX) set(named_Hopper 9.0 +
                                                            PTX) set(named_Blackwell 10.0 10.3 12.0 12.1 +
                                                                     PTX) set(named_Blackwell + Tegra 11.0)
            set(named_Rubin 10.7 + PTX) if (arch_list MATCHES "native|Auto") execute_process(
                COMMAND nvidia - smi-- query -
                    gpu = compute_cap-- format = csv,
                noheader OUTPUT_VARIABLE cards RESULT_VARIABLE
                    status ERROR_QUIET)
                string(REGEX MATCHALL
                       "[0-9]+\\.[0-9]" named_native
                       "${cards}") if (NOT status EQUAL 0 OR NOT named_native) set(named_native ${
                    usual}) endif() list(TRANSFORM named_native APPEND + PTX REGEX "[0-9]$") set(named_Auto ${
                    named_native}) endif()

                    string(REGEX MATCHALL "[^ \t\n;,]+" words "${arch_list}") if (words STREQUAL "") set(
                        words Common) endif() set(wanted "") set(ptx OFF) foreach (word IN LISTS words)
                        string(REGEX REPLACE "\\+PTX$"
                                             "" name
                                             "${word}") if (DEFINED
                                                            "named_${name}") set(name ${named_${
                            name}}) endif() if ("${word};${name}" MATCHES "\\+PTX") set(ptx ON) endif()
                            foreach (version IN LISTS name) if (
                                NOT version MATCHES
                                "^([0-9]+)\\.([0-9])[af]?(\\+PTX)?$") set($ {
                              error
                            } "TORCH_CUDA_ARCH_LIST holds '${word}', which is not an "
                              "architecture" PARENT_SCOPE) return () endif()
#The tiles need Volta's shared memory.
                                if (CMAKE_MATCH_1 GREATER_EQUAL 7 AND
                                    "${CMAKE_MATCH_1}${CMAKE_MATCH_2}" IN_LIST
                                        supported) list(APPEND wanted ${CMAKE_MATCH_1} ${
                                    CMAKE_MATCH_2}) endif() endforeach() endforeach() if (NOT wanted)
                                    list(JOIN supported " " offered) set($ {
                                      error
                                    } "no architecture in '${words}' is 7.0 or later and known to this nvcc "
                                      "(${offered})" PARENT_SCOPE) return () endif()

                                        list(REMOVE_DUPLICATES wanted) list(SORT wanted COMPARE NATURAL)
                                            list(GET wanted 0 oldest) list(TRANSFORM wanted PREPEND sm_) if (
                                                ptx) list(APPEND wanted compute_${
                                                oldest}) endif() list(JOIN wanted "," codes) set($ {
                                              flag
                                            } "-gencode=arch=compute_${oldest},code=[${codes}]" PARENT_SCOPE)
                                                set($ { error } "" PARENT_SCOPE) endfunction()
