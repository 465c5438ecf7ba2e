from gpucomm._collectives.schedule.segment cimport Piece, Round, Segment


# Every rank calls these in the same order. `turn` spreads the relaying over a node's ranks.

# Combines every rank's `mine`. On the owner it returns the result, which is ready from the round
# DELIVER on: `target` itself if that can take it, or else scratch, which is copied there. An
# empty target is ignored.
cdef Piece reduce_to(
    Segment *segment, int owner, int turn, Piece mine, Piece target, bint may_overlap
) noexcept nogil
# Brings the owner's `source` to every other rank's `target`, in DELIVER and FORWARD.
cdef void spread_from(
    Segment *segment, int owner, int turn, Piece source, Piece target) noexcept nogil
# Sends the piece to every other rank on this rank's node.
cdef void send_on_node(Segment *segment, Round round, Piece piece) noexcept nogil
