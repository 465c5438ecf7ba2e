# All that the layers above cimport from this folder. Each name is described where it is declared.
from gpucomm._collectives.execute cimport all_suit_mpi, run_planned, start_planned
from gpucomm._collectives.plan cimport Plan
from gpucomm._collectives.planning cimport (
    CollectiveCall, Edges, means_in_place, plan_again, plan_call,
)
