"""Sends, receives and probes: the eager and rendezvous protocols, and a communicator's state."""
