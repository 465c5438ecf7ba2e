from typing import final

@final
class PickleBuffer: ...
