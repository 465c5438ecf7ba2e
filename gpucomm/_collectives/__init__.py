"""Each collective once, as a schedule that the engine advances."""
