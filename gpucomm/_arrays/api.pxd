# All that the layers above cimport from this folder. Each name is described where it is declared.
from gpucomm._arrays.description cimport Description, Element, element_of
from gpucomm._arrays.dlpack cimport consumer_stream
from gpucomm._arrays.protocols cimport (
    AS_MESSAGE, FOR_WRITING, ONLY_LOOKING, WITH_STREAM, WITHOUT_DRIVER, find_array,
    is_numpys_memory, read_array, refresh_array,
)
