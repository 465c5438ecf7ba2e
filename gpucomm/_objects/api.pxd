# All that the layers above cimport from this folder. Each name is described where it is declared.
from gpucomm._objects.snapshots cimport order_after, queue_copy
