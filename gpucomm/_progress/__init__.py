"""Operations, the engine that advances them, and their control messages."""
